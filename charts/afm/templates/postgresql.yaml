{{- define "afm.postgresqlScript" }}
if ! test -d /data/postgresql; then
  # Initialised in another folder, so that an interrupted start leaves no partial database.
  rm -rf /data/new
  printf '%s\n' "$POSTGRES_PASSWORD" > /tmp/password
  initdb -D /data/new -U afm --pwfile=/tmp/password -A scram-sha-256 -E UTF8 --no-locale
  echo 'host all all all scram-sha-256' >> /data/new/pg_hba.conf
  mv /data/new /data/postgresql
fi
chmod 700 /data/postgresql
# Parallel queries would outgrow a container's /dev/shm.
exec postgres -D /data/postgresql --listen_addresses='*' --unix_socket_directories= \
  --max_connections=400 --max_parallel_workers_per_gather=0
{{- end }}

{{- if not .Values.existingSecrets.database }}
{{- $password := include "afm.password" (list . "postgresql" "POSTGRES_PASSWORD") }}
{{- $url := printf "postgresql://afm:%s@%s-postgresql:5432/postgres" (urlquery $password) .Release.Name }}
{{- /* On SIGTERM it would wait for its clients to leave. */}}
{{- $fastStop := dict "preStop" (dict "exec" (dict "command" (list "/bin/sh" "-c" "kill -INT 1"))) }}
{{- include "afm.bundled" (dict
  "root" $ "component" "postgresql" "values" .Values.postgresql "user" 999 "port" 5432 "protocol" "postgresql"
  "secret" (dict "POSTGRES_PASSWORD" $password "AFM_DATABASE_URL" $url)
  "script" (include "afm.postgresqlScript" .)
  "probe" (dict "exec" (dict "command" (list "pg_isready" "-h" "127.0.0.1" "-U" "afm" "-d" "postgres")))
  "lifecycle" $fastStop) }}
{{- end }}
