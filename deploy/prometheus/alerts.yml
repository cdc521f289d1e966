groups:
  - name: bellows
    rules:
      - alert: BellowsDown
        expr: up{job="bellows"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "The daemon on {{ $labels.instance }} does not answer."
          action: "Start it. Until then no balloon moves, and no pager that dies is replaced."

      # An event as well as a state: a wrapped VM that fails is deleted at once.
      - alert: BellowsVmFailed
        expr: increase(bellows_host_vm_failures_total[15m]) > 0
        labels: {severity: critical}
        annotations:
          summary: "A VM on {{ $labels.instance }} has failed."
          action: "The daemon's log has its name and the reason."

      - alert: BellowsVmBlocked
        expr: bellows_vm_blocked == 1
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "VM {{ $labels.vm }} stands still for want of DRAM, a spill disk or a pager."
          action: "`bellows show` gives the reason. It goes on by itself once that is mended."

      - alert: BellowsSpillNearlyFull
        expr: bellows_vm_spilled_bytes > 0.8 * bellows_vm_spill_quota_bytes
        for: 1m
        labels: {severity: critical}
        annotations:
          summary: "VM {{ $labels.vm }} has used over 80% of its spill quota."
          action: "Raise its DRAM, or it will stop when the quota is reached."

      - alert: BellowsVmSpilling
        expr: bellows_vm_spilled_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "VM {{ $labels.vm }} does not fit, and keeps pages on disk."
          action: "Raise its DRAM. `bellows show` says why its balloon does not help."

      - alert: BellowsVmStalled
        expr: rate(bellows_vm_stalled_seconds_total[5m]) > 0.1
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "VM {{ $labels.vm }} waits for faults {{ $value | humanizePercentage }} of the time."
          action: "`bellows advise` says how much DRAM would end that."

      - alert: BellowsPagerRestarting
        expr: increase(bellows_vm_pager_restarts_total[15m]) >= 3
        labels: {severity: warning}
        annotations:
          summary: "The pager of VM {{ $labels.vm }} keeps dying."
          action: "Look for the OOM killer in the kernel's log."

      - alert: BellowsShrinkStuck
        expr: bellows_host_returning_bytes > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "A lowered purchase on {{ $labels.instance }} has not been given back."
          action: "Find the block whose `borrowed_bytes` stays high."

      - alert: BellowsHostSoldOut
        expr: bellows_host_available_bytes < 0.05 * bellows_host_dram_bytes
        for: 30m
        labels: {severity: info}
        annotations:
          summary: "Under 5% of the DRAM of {{ $labels.instance }} is for sale."
          action: "New VMs may be refused here."
