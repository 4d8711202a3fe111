{{/* A map of settings, with each value as text. It refuses secrets, and what the chart sets itself. */}}
{{- define "afm.asText" -}}
{{- $texts := dict -}}
{{- range $name, $value := . -}}
  {{- if regexMatch "(?i)(_KEYS?|_TOKEN|PASSWORD|^AFM_(DATABASE_URL|CACHE_URL|BROKER_URL|S3_URL|S3_BUCKET|MLFLOW_URI|TRACES_HEADERS.*))$" $name -}}
    {{- fail (printf "settings.%s belongs in a Secret: see `secrets` and `existingSecrets`" $name) -}}
  {{- end -}}
  {{- if regexMatch "(?i)^(HOME|AFM_(HOME|HOST|ADDRESS|ADDRESSES.*|STOP_GRACE_SECONDS|OPEN_ACCESS|TLS_.*|OIDC_ISSUERS|S3_STS_URL|METRICS_.*|PROGRAMS_IN_PODS|LOG_FORMAT))$" $name -}}
    {{- fail (printf "settings.%s is set by the chart" $name) -}}
  {{- end -}}
  {{- if not (kindIs "invalid" $value) -}}
    {{- $_ := set $texts $name (kindIs "string" $value | ternary $value (toJson $value)) -}}
  {{- end -}}
{{- end -}}
{{ toJson $texts }}
{{- end }}

{{/* The variables of every pod. An address ends in a dot so that DNS look-ups skip the search list. */}}
{{- define "afm.sharedSettings" -}}
{{- $settings := include "afm.asText" .Values.settings | fromJson -}}
{{- range include "afm.services" . | splitList " " -}}
  {{- $address := printf "dns:///%s-%s.%s.svc.%s.:50052" $.Release.Name . $.Release.Namespace $.Values.clusterDomain -}}
  {{- $_ := set $settings (print "AFM_ADDRESSES__" (upper .)) $address -}}
{{- end -}}
{{- $_ := set $settings "AFM_LOG_FORMAT" .Values.monitoring.logFormat -}}
{{- $_ := set $settings "AFM_PROGRAMS_IN_PODS" "true" -}}
{{- $scheme := ternary "http" "https" (empty .Values.tls.secret) -}}
{{- $gateway := printf "%s://%s-gateway.%s.svc.%s:8080" $scheme .Release.Name .Release.Namespace .Values.clusterDomain -}}
{{- $_ := merge $settings (dict "AFM_GATEWAY_URL" $gateway) -}}
{{- with .Values.monitoring.metricsPort -}}
  {{- $_ := merge $settings (dict "AFM_METRICS_PORT" (toJson .) "AFM_METRICS_HOST" "0.0.0.0") -}}
{{- end -}}
{{- if not .Values.access.enabled -}}
  {{- $_ := set $settings "AFM_OPEN_ACCESS" "true" -}}
{{- end -}}
{{- if .Values.tls.secret -}}
  {{- $_ := set $settings "AFM_TLS_NAME" (required "tls.secret needs tls.name" .Values.tls.name) -}}
  {{- range $part, $file := dict "CERT" "tls.crt" "KEY" "tls.key" "CA" "ca.crt" -}}
    {{- $_ := set $settings (printf "AFM_TLS_%s_FILE" $part) (print "/etc/afm/tls/" $file) -}}
  {{- end -}}
{{- end -}}
{{ toYaml $settings }}
{{- end }}

{{- define "afm.settingsChecksum" -}}
{{ include "afm.sharedSettings" . | sha256sum }}
{{- end }}

{{/* The components that use each server. They may connect to it, and only they get its Secret. */}}
{{- define "afm.users" -}}
database: [store, migrate, test]
s3: [store, migrate, test]
cache: [search, crawl, reward, tools, environment, store, test]
broker: [worker, stage, training, gate]
{{- end }}

{{/* The gateway forwards its callers' keys, and has none of its own. The sandbox has only its own key. */}}
{{- define "afm.keyVariables" -}}
{{- $ := first . -}}
{{- $own := dict "gateway" list "migrate" list "sandbox" (list "SANDBOX") "store" (list "SERVICE" "SANDBOX" "ADMIN") -}}
{{- if $.Values.access.enabled }}
{{- range dig (last .) (list "SERVICE" "SANDBOX") $own }}
- name: AFM_{{ . }}_KEY
  valueFrom:
    secretKeyRef: {name: {{ include "afm.secretOf" (list $ "access") | quote }}, key: AFM_{{ . }}_KEY}
{{- end }}
{{- end }}
{{- end }}

{{/* Key by key, so that a pod does not start without one: a store would fall back on its own disk, and lose it. */}}
{{- define "afm.serverVariables" -}}
{{- $keys := dict
  "database" (list "AFM_DATABASE_URL")
  "s3" (list "AFM_S3_URL" "AFM_S3_BUCKET" "AFM_S3_ACCESS_KEY" "AFM_S3_SECRET_KEY")
  "cache" (list "AFM_CACHE_URL")
  "broker" (list "AFM_BROKER_URL") -}}
{{- if ((first .).Values.store.workloadIdentity).stsUrl -}}
  {{- $_ := set $keys "s3" (list "AFM_S3_URL" "AFM_S3_BUCKET") -}}
{{- end -}}
{{- range $server, $users := include "afm.users" . | fromYaml }}
{{- if has (last $) $users }}
{{- range get $keys $server }}
- name: {{ . }}
  valueFrom:
    secretKeyRef: {name: {{ include "afm.secretOf" (list (first $) $server) | quote }}, key: {{ . }}}
{{- end }}
{{- end }}
{{- end }}
{{- end }}
