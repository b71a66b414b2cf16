site_name: netwrap
theme: readthedocs
nav:
  - Overview: index.md
  - tutorial.md
  - Guides:
      - guides/tables.md
      - guides/text.md
      - guides/images.md
      - guides/time-series.md
      - guides/targets.md
      - guides/ranking.md
      - guides/generation.md
      - guides/tuning.md
      - guides/optimizers.md
      - guides/imbalance.md
      - guides/recipes.md
      - guides/debugging.md
      - guides/uncertainty.md
      - guides/distributions.md
      - guides/explaining.md
      - guides/embeddings.md
      - guides/tracking.md
      - guides/shipping.md
      - guides/scale.md
      - guides/custom-steps.md
      - guides/critics.md
      - guides/from-a-loop.md
      - from-skorch.md
  - Reference:
      - data.md
      - tables.md
      - parameters.md
      - validation.md
      - callbacks.md
      - history.md
      - saving.md
      - search.md
      - compile.md
      - scale.md
      - limits.md
      - upgrading.md
  - API:
      - api.md
      - api/nets.md
      - api/ensembles.md
      - api/searches.md
      - api/callbacks.md
      - api/parts.md
  - Explanations:
      - performance.md
      - architecture.md
      - promises.md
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
            heading_level: 2
            merge_init_into_class: true
            show_bases: false
            show_root_heading: true
            show_source: false
