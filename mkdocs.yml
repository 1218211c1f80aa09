site_name: sbg
site_description: Correct a scene graph model's bias towards common predicates, and score the correction fairly.

theme:
  font: false  # The pages load nothing from other sites.
  features: [content.code.copy, navigation.sections, navigation.footer]

nav:
  - Home: index.md
  - Getting started:
      - getting-started/demo.md
      - getting-started/own-data.md
      - getting-started/results-files.md
      - getting-started/photograph.md
  - Guides:
      - guides/paper.md
      - guides/correction.md
      - guides/generators.md
      - guides/tables.md
      - guides/export.md
      - guides/training.md
      - guides/checkpoints.md
      - guides/own-model.md
      - guides/one-stage.md
      - guides/gpu.md
  - Concepts:
      - concepts/glossary.md
      - concepts/method.md
      - concepts/metrics.md
      - concepts/lineage.md
      - concepts/your-files.md
      - concepts/overlap.md
      - concepts/results.md
      - concepts/evidence.md
  - Reference:
      - reference/commands.md
      - reference/settings.md
      - reference/python.md
      - reference/data.md
      - reference/importing.md
      - reference/models.md
      - reference/predict.md
      - reference/outputs.md
      - reference/cache.md
      - reference/performance.md
  - For contributors:
      - contributing/architecture.md

extra_css: [stylesheets/extra.css]

markdown_extensions:
  - pymdownx.highlight:
      pygments_lang_class: true
  - pymdownx.superfences
  - tables
  - toc:
      permalink: true

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_section_style: list
            heading_level: 3
            show_bases: false
            show_root_heading: true
            show_source: false
            filters: ["!^_"]
