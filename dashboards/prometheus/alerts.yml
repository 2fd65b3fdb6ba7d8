groups:
  - name: pleat
    rules:
      - alert: PleatSpendSpike
        # Over $5 in the last hour, and three times the hourly average of the day before it. A series that has appeared
        # in that hour counts whole, since its first value shows as no increase.
        expr: |
          sum by (client) (
            (pleat_cost_usd_total unless last_over_time(pleat_cost_usd_total[1d] offset 1h))
            or increase(pleat_cost_usd_total[1h])
          ) > 5
          > on (client) (
            3 * sum by (client) (increase(pleat_cost_usd_total[1d] offset 1h)) / 24
            or 0 * sum by (client) (pleat_cost_usd_total)
          )
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.client }} spends far more than usual; see pleat report --since 1h --by conversation"

      - alert: PleatCacheShareFalling
        # Under two thirds of its share of the day before, on more than 100 tokens a second.
        expr: |
          sum by (model) (rate(pleat_tokens_total{kind="cache_read"}[30m]))
            / (sum by (model) (rate(pleat_tokens_total{kind!="output"}[30m])) > 100)
          < 2 / 3 * sum by (model) (rate(pleat_tokens_total{kind="cache_read"}[1d] offset 30m))
            / sum by (model) (rate(pleat_tokens_total{kind!="output"}[1d] offset 30m))
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The cache of {{ $labels.model }} hits less than it did; see pleat report --since 1h --by miss"

      - alert: PleatBudgetNearlySpent
        expr: max by (client, team, period) (pleat_budget_spent_usd / pleat_budget_limit_usd) >= 0.9
        labels: {severity: warning}
        annotations:
          summary: >-
            {{ if $labels.client }}{{ $labels.client }}{{ else }}The team {{ $labels.team }}{{ end }}
            has spent 90% of its {{ $labels.period }} budget

      - alert: PleatUnpricedTraffic
        # A series that has just appeared shows no increase.
        expr: |
          sum by (model) (
            increase(pleat_unpriced_round_trips_total[30m]) > 0
            or (pleat_unpriced_round_trips_total unless pleat_unpriced_round_trips_total offset 30m)
          )
        labels: {severity: info}
        annotations:
          summary: "{{ $labels.model }} has no price, so its spend is not counted; set one under [models]"

      - alert: PleatOverflowReachesHarness
        expr: sum(increase(pleat_refusals_total{reason="overflow", recovered="false"}[15m])) > 0
        labels: {severity: critical}
        annotations:
          summary: "A request could not be made to fit; look for 'refused: overflow' in the log"

      - alert: PleatStoreFailing
        expr: sum by (instance) (increase(pleat_store_faults_total[5m])) > 0 and on (instance) pleat_store_failing == 1
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The store of {{ $labels.instance }} fails; traffic flows, and records wait in the journal"

      - alert: PleatReloadFailing
        expr: pleat_reload_failing == 1
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} refused its new settings, so the old keys and limits still hold; see its log"
