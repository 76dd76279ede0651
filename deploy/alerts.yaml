# Prometheus alert rules. Scrape the server's --http-port and each vLLM's /metrics.
groups:
  - name: kvshm
    rules:
      - alert: KvshmServerDown
        # Any target that has served kvshm's metrics, whatever its job is called.
        expr: up == 0 and on (job, instance) last_over_time(kvshm_capacity_bytes[1d])
        for: 2m
        labels: {severity: warning}
        annotations:
          summary: The kvshm server at {{ $labels.instance }} does not answer.
          description: Its engines serve uncached. See its log, and run `kvshm doctor` on its host.
      - alert: KvshmEngineUncached
        expr: vllm:kvshm_state{state="uncached"} == 1
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: The vLLM engine at {{ $labels.instance }} runs without the cache.
          description: The reason is in its log, on the line with `runs uncached` or `running uncached`.
      - alert: KvshmEnginesNotSharing
        expr: kvshm_engines{state!="caching"} > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $value }} engines at {{ $labels.instance }} are {{ $labels.state }}."
          description: "`kvshm status` names them, with the reason."
      - alert: KvshmEnginesApart
        expr: kvshm_engines_apart > 0
        for: 30m
        labels: {severity: info}
        annotations:
          summary: Engines of one model at {{ $labels.instance }} share no entries.
          description: "`kvshm status` names the setting in which they differ."
      - alert: KvshmLoadsFailing
        expr: rate(vllm:kvshm_load_failures_total[5m]) > 0.05
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: Loads keep failing in the vLLM engine at {{ $labels.instance }}.
          description: It recomputes those prompts. Its log says why each load failed.
      - alert: KvshmStoresDoNotFit
        expr: rate(kvshm_refused_chunks_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: Stores do not fit in L1 at {{ $labels.instance }}.
          description: A prompt is larger than L1, or the rest is leased. Raise --l1-size-gb.
      - alert: KvshmPoolTooSmall
        expr: >-
          (rate(kvshm_loaded_tokens_by_size_total{times="2"}[1h])
            - ignoring (times) rate(kvshm_loaded_tokens_by_size_total{times="1"}[1h]))
          / rate(kvshm_lookup_tokens_total[1h]) > 0.2
        for: 1h
        labels: {severity: info}
        annotations:
          summary: With twice the L1 at {{ $labels.instance }}, engines would load {{ $value | humanizePercentage }} more of the tokens.
          description: Raise --l1-size-gb, which keeps a kept pool's chunks, or try --eviction-policy adaptive.
      - alert: KvshmL2Failing
        expr: kvshm_l2_healthy == 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: The kvshm server at {{ $labels.instance }} cannot read or write L2.
          description: L1 still works. The server's log has the cause and the remedy.
