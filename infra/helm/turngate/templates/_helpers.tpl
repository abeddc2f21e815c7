{{/* Each template here takes a dict of `root`, the chart's context, and `role`: api, worker or migrate. */}}

{{- define "turngate.name" -}}
{{ .root.Release.Name | trunc 50 | trimSuffix "-" }}-{{ .role }}
{{- end }}

{{- define "turngate.selector" -}}
app.kubernetes.io/name: turngate
app.kubernetes.io/instance: {{ .root.Release.Name | quote }}
app.kubernetes.io/component: {{ .role }}
{{- end }}

{{- define "turngate.labels" -}}
{{ include "turngate.selector" . }}
app.kubernetes.io/version: {{ .root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ .root.Release.Service }}
{{- end }}

{{- define "turngate.pod" -}}
serviceAccountName: {{ .root.Values.serviceAccountName | quote }}
automountServiceAccountToken: false
# Kubernetes would otherwise set variables that begin with TURNGATE_ for a release of that name.
enableServiceLinks: false
{{- with .root.Values.image.pullSecrets }}
imagePullSecrets:
  {{- range . }}
  - name: {{ quote . }}
  {{- end }}
{{- end }}
securityContext:
  runAsNonRoot: true
  runAsUser: 10001
  fsGroup: 10001
{{- end }}

{{/*
Each pod carries turngate.toml in an annotation. Unlike a shared ConfigMap, that is there before the hook
runs, and an old pod that restarts during an upgrade still has the text that it can read.
*/}}
{{- define "turngate.configAnnotation" -}}
turngate/config: {{ .root.Values.config | toJson }}
{{- end }}

{{- define "turngate.volumes" -}}
volumes:
  - name: config
    downwardAPI:
      items:
        - path: turngate.toml
          fieldRef:
            fieldPath: metadata.annotations['turngate/config']
  {{- range .root.Values.volumes }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "turngate.volumeMounts" -}}
volumeMounts:
  - { name: config, mountPath: /etc/turngate, readOnly: true }
  {{- range .root.Values.volumeMounts }}
  - {{ toJson . }}
  {{- end }}
{{- end }}

{{- define "turngate.image" -}}
{{- $image := .root.Values.image -}}
{{- $tag := dig .role "imageTag" "" .root.Values.AsMap | default $image.tag | default .root.Chart.AppVersion -}}
{{- $repository := required "set image.repository to where you have pushed the image" $image.repository -}}
image: {{ printf "%s:%s" $repository $tag | quote }}
imagePullPolicy: {{ $image.pullPolicy }}
{{- end }}

{{- define "turngate.containerSecurity" -}}
allowPrivilegeEscalation: false
capabilities:
  drop: [ALL]
{{- if and (eq .role "worker") .root.Values.worker.sandbox }}
procMount: Unmasked
seccompProfile:
  type: Unconfined
appArmorProfile:
  type: Unconfined
{{- else }}
seccompProfile:
  type: RuntimeDefault
{{- end }}
{{- end }}

{{/* The operator's variables. This one also takes `own`, the chart's defaults for them. */}}
{{- define "turngate.env" -}}
{{- $values := .root.Values -}}
{{- if not $values.secrets }}
{{- fail "name a Secret with TURNGATE_DATABASE_URL in `secrets`" }}
{{- end -}}
envFrom:
  {{- range concat $values.secrets (dig .role "secrets" list $values.AsMap) }}
  - secretRef:
      name: {{ quote . }}
  {{- end }}
env:
  {{- range $name, $value := mergeOverwrite (dict "TURNGATE_CONFIG" "/etc/turngate/turngate.toml") .own $values.env }}
  - name: {{ quote $name }}
    value: {{ kindIs "float64" $value | ternary (int64 $value) $value | toString | replace "$" "$$" | quote }}
  {{- end }}
{{- end }}
