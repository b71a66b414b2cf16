site_name: netwrap
theme: readthedocs
nav:
  - index.md
  - data.md
  - parameters.md
  - search.md
  - callbacks.md
  - history.md
  - saving.md
  - custom-steps.md
  - critics.md
  - recipes.md
  - compile.md
  - scale.md
  - performance.md
  - limits.md
  - from-skorch.md
  - from-a-loop.md
  - architecture.md
  - api.md
validation:
  omitted_files: warn
  anchors: warn
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_style: numpy
            force_inspection: true  # the estimators' docstrings are put together on import
            filters: ["!^_"]
            heading_level: 3
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
