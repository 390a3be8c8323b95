"""Timings of gffn beside its peers. `docs/performance.md` lists the commands."""
