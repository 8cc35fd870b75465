# serve run profiles/ray/serve.yaml
# Read docs/deployment.md first: it explains each setting, and what Ray contacts as it starts.

proxy_location: HeadOnly
http_options:
  host: 127.0.0.1  # set `api_key_file` before you widen it
  port: 8000

applications:
  - name: draftgraph
    import_path: engine.replicas.app:build
    args:
      bundle: bundles/smollm2-1.7b  # what `make demo` builds; the same path on every node
    deployments:
      - name: Replica
        user_config:
          speculation: true
        autoscaling_config:
          min_replicas: 1
          max_replicas: 4  # on a CPU, each takes a whole machine unless `args` has `threads`
          policy:
            policy_function: engine.replicas.scaling:ByLoad
            policy_kwargs:
              target_load: 0.7  # of a replica's slots or KV; `engine plan` tells what it costs
          upscale_delay_s: 10
          downscale_delay_s: 600  # a replica that goes takes its prefix cache with it
