# For `promtool test rules`. Each alert is silent at first, and then fires for "a" alone.
rule_files:
  - alerts.yml

evaluation_interval: 1m

tests:
  - interval: 1m
    input_series:
      - {series: 'up{job="bellows",instance="a"}', values: 1 0x9}
      - {series: 'up{job="bellows",instance="b"}', values: 1 0 1x8}
      - {series: 'up{job="other",instance="c"}', values: 0x10}
    alert_rule_test:
      - {alertname: BellowsDown, eval_time: 2m}
      - alertname: BellowsDown
        eval_time: 4m
        exp_alerts:
          - exp_labels: {severity: critical, job: bellows, instance: a}
            exp_annotations:
              summary: "The daemon on a does not answer."
              action: "Start it. Until then no balloon moves, and no pager that dies is replaced."

  - interval: 1m
    input_series:
      - {series: 'bellows_host_vm_failures_total{instance="a"}', values: 0x4 1x5}
      - {series: 'bellows_host_vm_failures_total{instance="b"}', values: 3x4 0x5}
    alert_rule_test:
      - {alertname: BellowsVmFailed, eval_time: 4m}
      - alertname: BellowsVmFailed
        eval_time: 6m
        exp_alerts:
          - exp_labels: {severity: critical, instance: a}
            exp_annotations:
              summary: "A VM on a has failed."
              action: "The daemon's log has its name and the reason."

  - interval: 1m
    input_series:
      - {series: 'bellows_vm_blocked{vm="a"}', values: 0 1x9}
      - {series: 'bellows_vm_blocked{vm="b"}', values: 0 1 0x8}
    alert_rule_test:
      - {alertname: BellowsVmBlocked, eval_time: 1m}
      - alertname: BellowsVmBlocked
        eval_time: 3m
        exp_alerts:
          - exp_labels: {severity: critical, vm: a}
            exp_annotations:
              summary: "VM a stands still for want of DRAM, a spill disk or a pager."
              action: "`bellows show` gives the reason. It goes on by itself once that is mended."

  - interval: 1m
    input_series:
      - {series: 'bellows_vm_spilled_bytes{vm="a"}', values: 0+10x10}
      - {series: 'bellows_vm_spill_quota_bytes{vm="a"}', values: 100x10}
      - {series: 'bellows_vm_spilled_bytes{vm="b"}', values: 0x10}
      - {series: 'bellows_vm_spill_quota_bytes{vm="b"}', values: 0x10}
    alert_rule_test:
      - {alertname: BellowsSpillNearlyFull, eval_time: 8m}
      - alertname: BellowsSpillNearlyFull
        eval_time: 10m
        exp_alerts:
          - exp_labels: {severity: critical, vm: a}
            exp_annotations:
              summary: "VM a has used over 80% of its spill quota."
              action: "Raise its DRAM, or it will stop when the quota is reached."

  - interval: 1m
    input_series:
      - {series: 'bellows_vm_spilled_bytes{vm="a"}', values: 4096x20}
      - {series: 'bellows_vm_spilled_bytes{vm="b"}', values: 4096x9 0 4096x9}
    alert_rule_test:
      - {alertname: BellowsVmSpilling, eval_time: 14m}
      - alertname: BellowsVmSpilling
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, vm: a}
            exp_annotations:
              summary: "VM a does not fit, and keeps pages on disk."
              action: "Raise its DRAM. `bellows show` says why its balloon does not help."

  - interval: 1m
    input_series:
      - {series: 'bellows_vm_stalled_seconds_total{vm="a"}', values: 0+15x20}
      - {series: 'bellows_vm_stalled_seconds_total{vm="b"}', values: 0+3x20}
    alert_rule_test:
      - {alertname: BellowsVmStalled, eval_time: 10m}
      - alertname: BellowsVmStalled
        eval_time: 20m
        exp_alerts:
          - exp_labels: {severity: warning, vm: a}
            exp_annotations:
              summary: "VM a waits for faults 25% of the time."
              action: "`bellows advise` says how much DRAM would end that."

  - interval: 1m
    input_series:
      - {series: 'bellows_vm_pager_restarts_total{vm="a"}', values: 0x15 1 2 3 4}
      - {series: 'bellows_vm_pager_restarts_total{vm="b"}', values: 0x15 1x3}
    alert_rule_test:
      - {alertname: BellowsPagerRestarting, eval_time: 16m}
      - alertname: BellowsPagerRestarting
        eval_time: 19m
        exp_alerts:
          - exp_labels: {severity: warning, vm: a}
            exp_annotations:
              summary: "The pager of VM a keeps dying."
              action: "Look for the OOM killer in the kernel's log."

  - interval: 1m
    input_series:
      - {series: 'bellows_host_returning_bytes{instance="a"}', values: 4096x20}
      - {series: 'bellows_host_returning_bytes{instance="b"}', values: 4096x5 0x14}
    alert_rule_test:
      - {alertname: BellowsShrinkStuck, eval_time: 14m}
      - alertname: BellowsShrinkStuck
        eval_time: 16m
        exp_alerts:
          - exp_labels: {severity: warning, instance: a}
            exp_annotations:
              summary: "A lowered purchase on a has not been given back."
              action: "Find the block whose `borrowed_bytes` stays high."

  - interval: 1m
    input_series:
      - {series: 'bellows_host_available_bytes{instance="a"}', values: 4x35}
      - {series: 'bellows_host_dram_bytes{instance="a"}', values: 100x35}
      - {series: 'bellows_host_available_bytes{instance="b"}', values: 5x35}
      - {series: 'bellows_host_dram_bytes{instance="b"}', values: 100x35}
    alert_rule_test:
      - {alertname: BellowsHostSoldOut, eval_time: 29m}
      - alertname: BellowsHostSoldOut
        eval_time: 31m
        exp_alerts:
          - exp_labels: {severity: info, instance: a}
            exp_annotations:
              summary: "Under 5% of the DRAM of a is for sale."
              action: "New VMs may be refused here."
