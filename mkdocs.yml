site_name: gffn
theme: readthedocs
exclude_docs: |
  *.py
  __pycache__/

nav:
  - Start: index.md
  - Networks: guide.md
  - Edits: edits.md
  - Neurons: neurons.md
  - Splines: splines.md
  - Batch normalisation: normalisation.md
  - Derivatives: derivatives.md
  - Training: training.md
  - Curve fitting: curves.md
  - Biological models: biology.md
  - Populations: populations.md
  - Graph files: files.md
  - Saving: saving.md
  - Pictures: pictures.md
  - Performance: performance.md
  - Architecture: architecture.md
  - API: api.md
  - Common errors: errors.md

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: null
            extensions: [docs/fence_doctests.py]
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences
  - pycon

validation:
  anchors: warn
