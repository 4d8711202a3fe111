{{/* The value of a key in a Secret that the chart makes, or a new password. Takes the root, the component and the key. */}}
{{- define "afm.password" -}}
{{- $root := first . -}}
{{- $kept := lookup "v1" "Secret" $root.Release.Namespace (print $root.Release.Name "-" (index . 1)) -}}
{{ dig "data" (last .) "" $kept | b64dec | default (randAlphaNum 32) }}
{{- end }}

{{/*
A bundled server with its Secret and Service. Takes root, component, values, user, port, protocol, secret (a map),
script (which finds the Secret in its variables) and probe, and perhaps lifecycle. With a size, it has a volume at /data.
*/}}
{{- define "afm.bundled" }}
{{- $it := list .root .component }}
{{- $placement := pick .root.Values.defaults "nodeSelector" "tolerations" "affinity" "priorityClassName" }}
---
apiVersion: v1
kind: Secret
metadata:
  {{- include "afm.metadata" $it | nindent 2 }}
  annotations:
    {{- /* The volumes outlive the release, and so must their passwords. */}}
    helm.sh/resource-policy: keep
data:
  {{- range $key, $value := .secret }}
  {{ $key }}: {{ b64enc $value | quote }}
  {{- end }}
{{- include "afm.service" . }}
---
apiVersion: apps/v1
kind: {{ if .values.size }}StatefulSet{{ else }}Deployment{{ end }}
metadata:
  {{- include "afm.metadata" $it | nindent 2 }}
spec:
  replicas: 1
  selector:
    matchLabels:
      {{- include "afm.selector" $it | nindent 6 }}
  {{- if .values.size }}
  serviceName: {{ .root.Release.Name }}-{{ .component }}
  {{- /* Otherwise a pod that never became ready would not be replaced after its settings are fixed. */}}
  podManagementPolicy: Parallel
  volumeClaimTemplates:
    - metadata: {name: data}
      spec:
        accessModes: [ReadWriteOnce]
        {{- with .root.Values.storageClass }}
        storageClassName: {{ quote . }}
        {{- end }}
        resources:
          requests: {storage: {{ toJson .values.size }}}
  {{- else }}
  strategy: {type: Recreate}
  {{- end }}
  template:
    metadata:
      labels:
        {{- include "afm.selector" $it | nindent 8 }}
    spec:
      {{- include "afm.podBasics" (dict "root" .root "values" $placement "user" .user) | nindent 6 }}
      terminationGracePeriodSeconds: 60
      volumes:
        - {name: tmp, emptyDir: {}}
      containers:
        - name: {{ .component }}
          image: {{ quote .values.image }}
          imagePullPolicy: {{ .root.Values.image.pullPolicy }}
          workingDir: /tmp
          command:
            - /bin/sh
            - -ec
            - |
              {{- trim .script | nindent 14 }}
          envFrom:
            - secretRef: {name: {{ .root.Release.Name }}-{{ .component }}}
          ports:
            - containerPort: {{ .port }}
          resources: {{ toJson .values.resources }}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
            {{- if .values.size }}
            - {name: data, mountPath: /data}
            {{- end }}
          terminationMessagePolicy: FallbackToLogsOnError
          securityContext:
            {{- include "afm.noPrivileges" . | nindent 12 }}
          {{- include "afm.probes" (dict "alive" .probe "ready" .probe "startSeconds" 1800) | nindent 10 }}
          {{- with .lifecycle }}
          lifecycle: {{ toJson . }}
          {{- end }}
{{- end }}
