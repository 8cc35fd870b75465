# Scrapes a server, and stores its metrics under vLLM's names. See docs/operating.md.

scrape_configs:
  - job_name: draftgraph
    # authorization: {credentials_file: /etc/prometheus/draftgraph.key}
    static_configs:
      - targets: ["127.0.0.1:8000"]
        labels: {model_name: smol}  # vLLM's panels select by it
    metric_relabel_configs:
      - source_labels: [__name__]
        regex: draftgraph_(.*)
        target_label: __name__
        replacement: vllm:$1
      - source_labels: [__name__]
        regex: vllm:(time_per_output_token_seconds.*)
        target_label: __name__
        replacement: vllm:request_$1
      - source_labels: [__name__]
        regex: vllm:requests_total
        target_label: __name__
        replacement: vllm:request_success_total
      - source_labels: [finish_reason]
        target_label: finished_reason
