site_name: tilekit
site_description: Tile primitives for NVIDIA's CuTe DSL
use_directory_urls: false  # The built site then also works from a folder.
hooks: [docs/hooks.py]
exclude_docs: |
  hooks.py
  __pycache__/
not_in_nav: /source/
watch: [README.md, CHANGELOG.md, examples, tilekit]

nav:
  - Home: index.md
  - tutorial.md
  - Manual:  # The hook adds any page of docs/ that is not listed.
      - guide.md
      - reference.md
      - pytorch.md
      - debugging.md
      - report.md
      - blackwell.md
      - matmul.md
      - fused.md
  - API:
      - api/tilekit.md
      - api/ldst.md
      - api/tma.md
      - api/mma.md
      - api/warp.md
      - api/runtime.md
      - api/debug.md
      - api/ops.md
  - benchmarks.md
  - architecture.md
  - changelog.md

validation:
  omitted_files: warn
  unrecognized_links: warn
  anchors: warn

theme:
  name: material
  font: false
  features: [content.code.copy, navigation.sections]

markdown_extensions:
  - pymdownx.highlight
  - pymdownx.superfences
  - toc: {permalink: true, toc_depth: 3}

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            filters:
              - "!^_"
              - "^__(call|getitem)__$"
              - "^__ldg$"
              # What tilekit's classes call on each other.
              - "!^(note|require_|signal_free$|release_held$|await_releases|hold$|given$)"
              - "!^(operands|bytes_from|has_copy_from|peer_address|outlive_peers)$"
            inherited_members: true
            merge_init_into_class: true
            separate_signature: true
            show_bases: false
            show_root_heading: true
            show_signature_annotations: true
            show_source: false
