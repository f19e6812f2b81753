rule_files:
  - ../../examples/alerts.yml
tests:
  - name: a healthy server
    interval: 1m
    input_series:
      - { series: 'graphlife_oldest_unfinished_replay_seconds{rank="0"}', values: 0.1x70 }
      - { series: 'graphlife_stalls_total{rank="0"}', values: 0x70 }
      - { series: 'graphlife_device_faults_total{rank="0"}', values: 0x70 }
      - { series: 'graphlife_retirements_total{rank="0"}', values: 0x70 }
      - { series: 'graphlife_eager_steps_total{rank="0",reason="too_large"}', values: 0+9x70 }
      - { series: 'graphlife_padding_rows_total{rank="0"}', values: 0+10x70 }
      - { series: 'graphlife_batch_rows_total{rank="0"}', values: 0+90x70 }
    promql_expr_test:
      - { expr: ALERTS, eval_time: 65m, exp_samples: [] }
  - name: a server with every trouble
    interval: 1m
    input_series:
      - { series: 'graphlife_oldest_unfinished_replay_seconds{rank="0"}', values: 0x62 60+60x8 }
      - { series: 'graphlife_stalls_total{rank="0"}', values: 0x62 1x8 }
      - { series: 'graphlife_device_faults_total{rank="0"}', values: 0x70 }
      - { series: 'graphlife_retirements_total{rank="0"}', values: 1x70 }
      - { series: 'graphlife_eager_steps_total{rank="0",reason="dropped"}', values: 0+9x70 }
      - { series: 'graphlife_padding_rows_total{rank="0"}', values: 0+60x70 }
      - { series: 'graphlife_batch_rows_total{rank="0"}', values: 0+90x70 }
    promql_expr_test:
      - expr: count(ALERTS{alertstate="firing"})
        eval_time: 65m
        exp_samples:
          - { labels: "{}", value: 5 }
