# promtool test rules dashboards/prometheus/alerts.test.yml
rule_files: [alerts.yml]
evaluation_interval: 1m

tests:
  - name: a spike fires, and steady spend or a small sum does not
    interval: 5m
    input_series:
      - {series: 'pleat_cost_usd_total{client="spiky"}', values: 0+0.1x300 32+2x20}
      - {series: 'pleat_cost_usd_total{client="steady"}', values: 0+2x321}
      - {series: 'pleat_cost_usd_total{client="small"}', values: 0+0x300 0+0.1x20}
    alert_rule_test:
      - {eval_time: 25h, alertname: PleatSpendSpike}
      - eval_time: 26h
        alertname: PleatSpendSpike
        exp_alerts:
          - exp_labels: {client: spiky, severity: warning}
            exp_annotations: {summary: "spiky spends far more than usual; see pleat report --since 1h --by conversation"}

  - name: a client's very first spend fires, also in one step on a new model
    interval: 5m
    input_series:
      - {series: 'pleat_cost_usd_total{client="new", model=""}', values: 0+0x40}
      - {series: 'pleat_cost_usd_total{client="new", model="m"}', values: _x30 20+0x10}
    alert_rule_test:
      - {eval_time: 2h, alertname: PleatSpendSpike}
      - eval_time: 2h45m
        alertname: PleatSpendSpike
        exp_alerts:
          - exp_labels: {client: new, severity: warning}
            exp_annotations: {summary: "new spends far more than usual; see pleat report --since 1h --by conversation"}

  - name: a cache that stops hitting fires, and one that never hit does not
    interval: 5m
    input_series:
      - {series: 'pleat_tokens_total{model="m", kind="cache_read"}', values: 0+900000x60 54000000+0x12}
      - {series: 'pleat_tokens_total{model="m", kind="input"}', values: 0+100000x60 7000000+1000000x12}
      - {series: 'pleat_tokens_total{model="plain", kind="cache_read"}', values: 0+0x73}
      - {series: 'pleat_tokens_total{model="plain", kind="input"}', values: 0+1000000x73}
    alert_rule_test:
      - {eval_time: 5h, alertname: PleatCacheShareFalling}
      - eval_time: 5h45m
        alertname: PleatCacheShareFalling
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations: {summary: "The cache of m hits less than it did; see pleat report --since 1h --by miss"}

  - name: budgets, unpriced traffic, overflows and the store
    interval: 1m
    input_series:
      - {series: 'pleat_budget_spent_usd{client="ci", period="daily"}', values: 0+1x60}
      - {series: 'pleat_budget_limit_usd{client="ci", period="daily"}', values: 10+0x60}
      - {series: 'pleat_budget_spent_usd{team="web", period="daily"}', values: 0+1x60}
      - {series: 'pleat_budget_limit_usd{team="web", period="daily"}', values: 11+0x60}
      - {series: 'pleat_unpriced_round_trips_total{model="new"}', values: _x6 1+0x54}
      - {series: 'pleat_refusals_total{reason="overflow", recovered="true"}', values: 0+1x60}
      - {series: 'pleat_refusals_total{reason="overflow", recovered="false"}', values: 0+0x6 1+0x53}
      - {series: 'pleat_store_faults_total{instance="a"}', values: 0+0x5 10+10x10 110+0x43}
      - {series: 'pleat_store_failing{instance="a"}', values: 0+0x5 1+0x10 0+0x43}
    alert_rule_test:
      - {eval_time: 5m, alertname: PleatBudgetNearlySpent}
      - {eval_time: 5m, alertname: PleatOverflowReachesHarness}
      - {eval_time: 5m, alertname: PleatStoreFailing}
      - {eval_time: 50m, alertname: PleatUnpricedTraffic}
      - {eval_time: 20m, alertname: PleatStoreFailing}
      - eval_time: 10m
        alertname: PleatBudgetNearlySpent
        exp_alerts:
          - exp_labels: {client: ci, period: daily, severity: warning}
            exp_annotations: {summary: ci has spent 90% of its daily budget}
          - exp_labels: {team: web, period: daily, severity: warning}
            exp_annotations: {summary: The team web has spent 90% of its daily budget}
      - eval_time: 10m
        alertname: PleatUnpricedTraffic
        exp_alerts:
          - exp_labels: {model: new, severity: info}
            exp_annotations: {summary: "new has no price, so its spend is not counted; set one under [models]"}
      - eval_time: 10m
        alertname: PleatOverflowReachesHarness
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations: {summary: "A request could not be made to fit; look for 'refused: overflow' in the log"}
      - eval_time: 10m
        alertname: PleatStoreFailing
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "The store of a fails; traffic flows, and records wait in the journal"}

  - name: a refused reload fires until one succeeds
    interval: 1m
    input_series:
      - {series: 'pleat_reload_failing{instance="a"}', values: 1+0x5 0+0x5}
    alert_rule_test:
      - {eval_time: 10m, alertname: PleatReloadFailing}
      - eval_time: 3m
        alertname: PleatReloadFailing
        exp_alerts:
          - exp_labels: {instance: a, severity: critical}
            exp_annotations: {summary: "a refused its new settings, so the old keys and limits still hold; see its log"}
