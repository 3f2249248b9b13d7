groups:
  - name: wgnode
    rules:
      - alert: WgnodeNetworkUnhealthy
        expr: wgnode_network_healthy == 0
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.instance }} cannot serve {{ $labels.network }} properly"
          description: Run `wgnode doctor` for the cause and its fix.
      - alert: WgnodeNetworkNotReady
        expr: wgnode_network_ready == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          summary: "{{ $labels.network }} has no gateway that answers, or another fault"
          description: The Wireguard's status has the cause, and `wgnode doctor` shows it.
      - alert: WgnodeFailoverWouldBeSlow
        expr: wgnode_failover_gateway_heard == 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} gets no heartbeats from {{ $labels.gateway }}"
          description: Run `wgnode doctor` for the cause and its fix.
      - alert: WgnodeNatTableFilling
        expr: wgnode_nat_flows / wgnode_nat_capacity_flows > 0.8
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "The NAT's table on {{ $labels.instance }} is {{ $value | humanizePercentage }} full"
          description: Find the peer with `wgnode flows`, or raise agent.maxFlows.
      - alert: WgnodeNewFlowsDropped
        expr: rate(wgnode_drops_total{reason=~"table_full|over_quota|no_free_port|no_source_address"}[5m]) > 0
        for: 10m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} drops new flows: {{ $labels.reason }}"
          description: Run `wgnode drops` to see which peers are affected.
      - alert: WgnodeReconcileFailing
        expr: rate(wgnode_reconcile_errors_total[5m]) > 0
        for: 15m
        labels: {severity: warning}
        annotations:
          summary: "{{ $labels.instance }} keeps failing to apply changes"
          description: The instance's log has the error.
