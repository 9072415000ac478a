site_name: jsvd
site_description: Truncated SVD for JAX
theme:
  name: material
  font: false
  features: [content.code.copy]
nav:
  - Start: index.md
  - Accuracy and failure: accuracy.md
  - Gradients: gradients.md
  - Flax: flax.md
  - Sparse and large data: large.md
  - Coming from other libraries: migrating.md
  - Examples: examples.md
  - Benchmarks: benchmarks.md
  - Architecture: architecture.md
  - API reference: api.md
markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true}
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            show_root_heading: true
            show_source: false
            show_bases: false
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            separate_signature: true
validation:
  omitted_files: warn
  anchors: warn
