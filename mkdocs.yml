site_name: jaxlayers
theme:
  name: readthedocs
  highlightjs: false
validation:
  omitted_files: warn
  anchors: warn
nav:
  - index.md
  - reindexing.md
  - fused.md
  - sparse.md
  - loss.md
  - host_call.md
  - estimators.md
  - images.md
  - modules.md
  - loading.md
  - rows.md
  - files.md
  - recipes.md
  - rebatching.md
  - prefetching.md
  - hosts.md
  - gpu.md
  - migrating.md
  - benchmarks.md
  - api.md
  - architecture.md
plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          options:
            docstring_options: {warn_unknown_params: false, warn_missing_types: false}
            filters:
              - "!^_"
              - "^__call__$"
              # What a Stream offers to the other stages, and not to users.
              - "!^(lookahead|pause|runs_user_code)$"
            merge_init_into_class: true
            separate_signature: true
            show_root_heading: true
            show_source: false
