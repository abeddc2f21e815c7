{{- range $role := list "api" "worker" }}
{{- $own := dict "root" $ "role" $role }}
{{- $values := index $.Values $role }}
{{- $env := dict "TURNGATE_OPS_LISTEN" "0.0.0.0:7471" }}
{{- if eq $role "api" }}
{{- $_ := set $env "TURNGATE_LISTEN" "0.0.0.0:7470" }}
{{- end }}
{{- if $values.http }}
{{- $_ := set $env "TURNGATE_HTTP_LISTEN" "0.0.0.0:7480" }}
{{- end }}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: {{ include "turngate.name" $own }}
  labels:
    {{- include "turngate.labels" $own | nindent 4 }}
spec:
  replicas: {{ $values.replicas }}
  strategy:
    rollingUpdate: { maxUnavailable: 0, maxSurge: 1 }
  selector:
    matchLabels:
      {{- include "turngate.selector" $own | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "turngate.labels" $own | nindent 8 }}
      annotations:
        {{- include "turngate.configAnnotation" $own | nindent 8 }}
        {{- range $name, $value := $values.podAnnotations }}
        {{ quote $name }}: {{ quote $value }}
        {{- end }}
    spec:
      {{- include "turngate.pod" $own | nindent 6 }}
      terminationGracePeriodSeconds: {{ $values.terminationGracePeriodSeconds }}
      # The pod's own first process then collects the children that tools leave behind.
      shareProcessNamespace: true
      {{- if $values.sandbox }}
      hostUsers: false
      {{- end }}
      nodeSelector: {{ toJson $values.nodeSelector }}
      tolerations: {{ toJson $values.tolerations }}
      topologySpreadConstraints:
        - topologyKey: kubernetes.io/hostname
          maxSkew: 1
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              {{- include "turngate.selector" $own | nindent 14 }}
      {{- include "turngate.volumes" $own | nindent 6 }}
      containers:
        - name: {{ $role }}
          {{- include "turngate.image" $own | nindent 10 }}
          args: [{{ $role }}]
          {{- include "turngate.env" (set $own "own" $env) | nindent 10 }}
          ports:
            - { name: ops, containerPort: 7471 }
            {{- if eq $role "api" }}
            - { name: grpc, containerPort: 7470 }
            {{- end }}
            {{- if $values.http }}
            - { name: http, containerPort: 7480 }
            {{- end }}
          # A worker may first install a sandbox's packages.
          startupProbe:
            httpGet: { path: /healthz, port: ops }
            periodSeconds: 2
            failureThreshold: 300
          livenessProbe:
            httpGet: { path: /healthz, port: ops }
            timeoutSeconds: 10
            failureThreshold: 6
          readinessProbe:
            httpGet: { path: /readyz, port: ops }
            periodSeconds: 5
            timeoutSeconds: 5
          {{- if eq $role "api" }}
          # It serves on until the Service has stopped sending it new connections.
          lifecycle:
            preStop:
              sleep: { seconds: 5 }
          {{- end }}
          {{- include "turngate.volumeMounts" $own | nindent 10 }}
          resources: {{ toJson $values.resources }}
          securityContext:
            {{- include "turngate.containerSecurity" $own | nindent 12 }}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: {{ include "turngate.name" $own }}
  labels:
    {{- include "turngate.labels" $own | nindent 4 }}
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow
  selector:
    matchLabels:
      {{- include "turngate.selector" $own | nindent 6 }}
{{- end }}
