site_name: voltray
# This theme's defaults would load a highlighter from another site.
theme: {name: readthedocs, highlightjs: false}
markdown_extensions: [tables, pymdownx.superfences]
hooks: [docs/site_hook.py]
exclude_docs: site_hook.py
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options: {show_root_heading: true, show_source: false, show_if_no_docstring: true, filters: ["!^_"]}
nav:
  - index.md
  - tutorial.md
  - Pipelines: [pipelines.md, windows.md, stores.md, guarantees.md, configuration.md, yaml.md]
  - Connectors: [voltdb.md, files.md, formats.md, network-connectors.md, security.md, own-connectors.md, reference/README.md]
  - Running: [clusters.md, models.md, observability.md, performance.md]
  - from-voltsp.md
  - architecture.md
  - api.md
not_in_nav: reference/*
