{{- if .Values.createNamespace }}
apiVersion: v1
kind: Namespace
metadata:
  name: {{ .Release.Namespace }}
  labels:
    # The agent uses the host's network and its BPF file system.
    pod-security.kubernetes.io/enforce: privileged
{{- end }}
