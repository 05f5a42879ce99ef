site_name: edgepose
site_dir: build/docs
strict: true
use_directory_urls: false  # so that the site opens from a directory
theme:
  name: readthedocs
  highlightjs: false  # it would load from a CDN
hooks: [docs/hooks.py]

validation:
  omitted_files: warn
  absolute_links: warn
  unrecognized_links: warn
  anchors: warn

plugins:
  - search
  - mkdocstrings:
      handlers:
        python:
          paths: [.]
          options:
            heading_level: 3
            members_order: source
            merge_init_into_class: true
            filters: ["!^_", "^__(call|getitem)__$"]
            separate_signature: true
            show_root_heading: true
            show_root_full_path: false
            show_source: false
            docstring_section_style: list

# Paths are from the repository's root; see docs/hooks.py.
nav:
  - README.md
  - docs/install.md
  - docs/keypoints.md
  - Guides:
      - docs/guides/video-and-photos.md
      - docs/guides/zones.md
      - docs/jetson.md
      - docs/guides/score-tracking.md
      - docs/guides/fine-tune.md
      - docs/guides/own-network.md
      - docs/guides/ultralytics.md
      - docs/guides/mmpose.md
      - docs/guides/trt-pose.md
      - docs/guides/triton.md
      - docs/guides/cpp.md
      - docs/guides/deepstream.md
  - Topics:
      - docs/runtime.md
      - docs/poses.md
      - docs/events.md
      - docs/models.md
      - docs/convert.md
      - docs/int8.md
      - docs/end-to-end.md
      - docs/labels.md
      - docs/training.md
      - docs/robots.md
      - docs/serve.md
      - docs/deploy.md
      - docs/troubleshooting.md
  - Figures:
      - docs/support.md
      - docs/results.md
      - docs/speed.md
  - Reference:
      - docs/cli.md
      - docs/api.md
      - docs/formats.md
      - docs/development.md
      - CONTRIBUTING.md
      - CHANGELOG.md
