# Alert rules for floodway. FloodwayDown expects the scrape job to be named "floodway".
groups:
  - name: floodway
    rules:
      - alert: FloodwayDown
        expr: up{job="floodway"} == 0
        for: 1m
        labels: { severity: critical }
        annotations:
          summary: "floodway does not answer"
          description: "It has stopped, or a worker hangs. Any traffic that still flows is unranked."

      - alert: FloodwayBackendDown
        expr: floodway_backend_up == 0
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.backend }} is down"
          description: "Its messages wait, and are then swept or dropped. `floodway health` gives the reason."

      - alert: FloodwayServerDown
        expr: floodway_server_up == 0 and floodway_server_paused == 0
        for: 2m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.server }} of {{ $labels.backend }} is down"
          description: "The other servers get its terminals. `floodway stats` gives the reason."

      - alert: FloodwaySeesNoReplies
        expr: floodway_pace_unanswered == 1 and on (instance, backend) floodway_backend_up == 1
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} {{ $labels.server }} is not seen to answer"
          description: "Its rate cannot be learned. Either it hangs, or its replies go another way and it needs a fixed `rate`."

      - alert: FloodwayAddressUnreachable
        expr: floodway_backend_unreachable_addresses > 0 and floodway_backend_up == 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Some addresses of {{ $labels.backend }} take nothing"
          description: "Their messages wait, while the others go on. `floodway stats` names them."

      - alert: FloodwayDropsMostUrgent
        expr: >-
          sum without (reason) (rate(floodway_messages_dropped_total{reason!~"discarded|blocked"}[5m])) > 0
          and ignoring (direction) floodway_priority_rank == 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.backend }} is losing its most urgent messages"
          description: "They alone are more than it takes, or its link or disk has failed. `floodway stats` gives the reason."

      - alert: FloodwayDrops
        expr: rate(floodway_messages_dropped_total{reason!~"discarded|blocked"}[5m]) > 0
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.priority }} messages of {{ $labels.backend }} are dropped: {{ $labels.reason }}"
          description: "The overload has lasted ten minutes. `floodway top` shows who holds most."

      - alert: FloodwayKernelDrops
        expr: rate(floodway_kernel_dropped_messages_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "The kernel drops messages before they are ranked"
          description: "Urgent ones may be among them. Add workers, or raise pool.ring."

      - alert: FloodwayNicDrops
        expr: rate(floodway_nic_dropped_total[5m]) > 0
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.interface }} drops frames before they are ranked"
          description: "The NIC runs out of buffers, and urgent messages may be lost. Deepen its ring, or add queues and workers."

      - alert: FloodwayRanksNothing
        expr: max without (reason) (floodway_interface_all_passed) == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "All traffic for the backends on {{ $labels.interface }} passes unranked"
          description: "No priority or rate applies to it. `floodway stats` gives the reason, and the log the remedy."

      - alert: FloodwayTrafficUnseen
        expr: floodway_interface_unseen == 1
        for: 2m
        labels: { severity: critical }
        annotations:
          summary: "XDP does not see traffic for the backends on {{ $labels.interface }}"
          description: "It probably arrives on another device, like a virtual function, and no priority or rate applies to it."

      - alert: FloodwayPassesUnranked
        expr: rate(floodway_messages_passed_total{reason=~"fragment|oversize|outside_from|no_worker"}[5m]) > 1
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Messages pass unranked: {{ $labels.reason }}"
          description: "They reach the backend without a priority, and what is beyond its pace is dropped."

      - alert: FloodwayLinkDown
        expr: >-
          floodway_interface_carrier == 0
          or ignoring (mode) floodway_interface_xdp_mode{mode="detached"} == 1
        for: 30s
        labels: { severity: critical }
        annotations:
          summary: "{{ $labels.interface }} is down or gone"
          description: "Messages for it wait, and are then swept or dropped."

      - alert: FloodwaySpoolFilling
        expr: floodway_spool_size_bytes / floodway_spool_max_size_bytes > 0.8
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The spool is over 80% full"
          description: "At sweep.max_size the least urgent messages are dropped."

      - alert: FloodwayBacklogOld
        expr: floodway_spool_age_seconds > 3600
        for: 5m
        labels: { severity: warning }
        annotations:
          summary: "The backlog of {{ $labels.backend }} is over an hour old"
          description: "Raise its rate, if it can take more."

      - alert: FloodwayPaused
        expr: floodway_backend_paused == 1
        for: 30m
        labels: { severity: warning }
        annotations:
          summary: "{{ $labels.backend }} has been paused for half an hour"
          description: "`floodway resume` lets its messages go."

      - alert: FloodwayWorkerBusy
        expr: rate(floodway_worker_busy_seconds_total[5m]) > 0.8
        for: 10m
        labels: { severity: warning }
        annotations:
          summary: "Worker {{ $labels.worker }} is over 80% busy"
          description: "Beyond its limit, XDP sheds the less urgent messages. Add queues and workers."
