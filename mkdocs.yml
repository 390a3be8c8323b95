site_name: gffn
theme: readthedocs

nav:
  - Start: index.md
  - Networks: guide.md
  - Neurons: neurons.md
  - Splines: splines.md
  - Derivatives and costs: derivatives.md
  - Training: training.md
  - Biological models: biology.md
  - Populations: populations.md
  - Files: files.md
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
            heading_level: 3
            members_order: source
            show_root_heading: true
            show_source: false

markdown_extensions:
  - pymdownx.superfences
