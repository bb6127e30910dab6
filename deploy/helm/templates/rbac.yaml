apiVersion: v1
kind: ServiceAccount
metadata:
  {{- include "jobwatch.metadata" . | nindent 2 }}

{{- /* The namespaces that the config reads with this account. "" stands for all of them. */}}
{{- $namespaces := list }}
{{- range dig "discovery" "kubernetes" list .Values.config }}
  {{- $entry := . | default dict }}
  {{- if not $entry.kubeconfig }}
    {{- $namespaces = concat $namespaces ($entry.namespaces | default "" | toStrings) }}
  {{- end }}
{{- end }}

{{- /* The name includes the release's namespace, because two releases may watch the same namespace. */}}
{{- $name := printf "%s:%s" .Release.Namespace (include "jobwatch.name" .) }}
{{- range $namespace := ternary (list "") (uniq $namespaces) (has "" $namespaces) }}
{{- $kind := empty $namespace | ternary "ClusterRole" "Role" }}
{{- $metadata := dict "name" $name "labels" (include "jobwatch.selector" $ | fromYaml) }}
{{- if $namespace }}{{ $_ := set $metadata "namespace" $namespace }}{{ end }}
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}
metadata:
  {{- toYaml $metadata | nindent 2 }}
rules:
  - apiGroups: [batch]
    resources: [cronjobs, jobs]
    verbs: [list, watch]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: {{ $kind }}Binding
metadata:
  {{- toYaml $metadata | nindent 2 }}
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: {{ $kind }}
  name: {{ $name | quote }}
subjects:
  - kind: ServiceAccount
    name: {{ include "jobwatch.name" $ }}
    namespace: {{ $.Release.Namespace | quote }}
{{- end }}
