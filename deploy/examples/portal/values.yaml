# Values for the chart. docs/portal.md explains them.
portal:
  enabled: true
  ingress: {enabled: true, className: nginx}
  config:
    url: https://vpn.example.com
    oidc:
      issuer: https://id.example.com/realms/company
      clientId: wgnode
    adminGroups: [vpn-admins]
    networks:
      - {namespace: default, name: vpn, groups: [staff], devices: 3, ttl: 30d}
      - {namespace: default, name: vpn, groups: [contractors], devices: 1, ttl: 7d}
    labels:
      engineering: {team-engineering: "true"}
