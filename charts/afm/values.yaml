# The values of the afm chart. docs/operating/ explains how to install and run it.

# The container image that all of the platform's own pods run.
image:
  # The repository of the image, which you build from infra/Containerfile.
  repository: afm
  # The tag of the image. Default: the chart's appVersion.
  tag: ""
  # The tag of the image for pods that have a GPU. Default: `tag` followed by `-cuda`.
  gpuTag: ""
  # When Kubernetes pulls the image: Always, IfNotPresent or Never.
  pullPolicy: IfNotPresent
  # The names of the Secrets that hold credentials for the image's registry.
  pullSecrets: []

# Environment variables for every pod, including those that the operator makes. docs/reference/settings.md lists them. A
# change replaces the serving pods, a few at a time.
settings: {}

# The names of Secrets that you provide. Each of the first four points to a server of your own, and replaces a bundled
# one.
existingSecrets:
  # A Secret with AFM_DATABASE_URL, for your own PostgreSQL.
  database: ""
  # A Secret with AFM_S3_URL, AFM_S3_BUCKET, AFM_S3_ACCESS_KEY and AFM_S3_SECRET_KEY, for your own S3 storage.
  # With `store.workloadIdentity`, it needs only the first two.
  s3: ""
  # A Secret with AFM_CACHE_URL, for your own Valkey or Redis as the tools' cache.
  cache: ""
  # A Secret with AFM_BROKER_URL, for your own Celery broker. Put nothing else in it, since the pods that the operator
  # makes get all of its keys.
  broker: ""
  # A Secret with AFM_SERVICE_KEY, AFM_SANDBOX_KEY and AFM_ADMIN_KEY, to use in place of keys that the chart generates.
  access: ""

# How callers of the platform are authenticated.
access:
  # Whether every call needs an API key or a token.
  enabled: true
  # The OIDC providers whose tokens are taken beside keys. Each has `url`, `audience`, `mappings` and the other fields
  # of AFM_OIDC_ISSUERS. With `inCluster: true`, its keys are read from this cluster's API server.
  oidcIssuers: []

# Encryption of the platform's gRPC and HTTP traffic.
tls:
  # The name of a Secret with tls.crt, tls.key and ca.crt, as cert-manager makes it. If it is set, gRPC and HTTP are
  # served over TLS only.
  secret: ""
  # A host name in that certificate, which the platform's components expect when they call one another.
  name: ""

# Metrics, alerts, the dashboard and the log format.
monitoring:
  # The port on which each pod serves Prometheus metrics. Set it to null to turn them off.
  metricsPort: 9090
  # The NetworkPolicy peers that may read the metrics. Metrics need no key, and name every project and model.
  scrapers: []
  # Whether to create a PodMonitor and a PrometheusRule, which need the Prometheus operator's CRDs.
  prometheusOperator: false
  # Whether to create a ConfigMap with the dashboard, for Grafana's sidecar to load.
  dashboard: false
  # Labels for the PodMonitor, the PrometheusRule and the dashboard, so that your Prometheus selects them.
  labels: {}
  # The format of the pods' logs: json or text.
  logFormat: json

# Whether this release installs the CRDs. Only one release in a cluster can, so set it to false in any other.
crds: true
# The DNS domain of the cluster, which is used in the services' addresses.
clusterDomain: cluster.local
# The name of the Kubernetes resource by which pods request GPUs.
gpuResource: nvidia.com/gpu

# Defaults for the components below, from `operator` to `worker`. Each of them takes these keys too, and its own values
# take precedence.
defaults:
  # The number of pods of each component. With autoscaling, it is the minimum.
  replicas: 2
  # A HorizontalPodAutoscaler that follows each component's CPU use.
  autoscaling:
    # Whether the number of pods follows the load.
    enabled: true
    # The most pods that the autoscaler may run.
    maxReplicas: 8
    # The mean CPU use that the autoscaler aims for, as a percentage of a pod's request.
    cpuPercent: 75
  # The CPU and memory requests and limits of each pod.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 2Gi}
  # Environment variables for the component's pods, in addition to the top-level `settings`.
  settings: {}
  # The names of Secrets whose keys become environment variables, such as a provider's API keys.
  secrets: []
  # Whether an upgrade starts a new pod before it stops an old one.
  surge: true
  # The seconds that a pod is given to start before Kubernetes restarts it.
  startSeconds: 600
  # The seconds for which a stopping pod still accepts new calls, which applies to an AgentModel's pods too. Make it 10
  # more than the time for which the cluster's DNS caches an answer.
  lingerSeconds: 40
  # The seconds that a stopping pod's running calls are given to finish, after `lingerSeconds`.
  stopSeconds: 60
  # The labels that a node must have for the pods to run on it.
  nodeSelector: {}
  # The node taints that the pods tolerate.
  tolerations: []
  # The Kubernetes affinity rules of the pods.
  affinity: {}
  # The name of the PriorityClass of the pods.
  priorityClassName: ""
  # Annotations that are added to each pod.
  podAnnotations: {}
  # Additional Kubernetes volumes for each pod.
  volumes: []
  # Where those volumes are mounted in each pod's container.
  volumeMounts: []

# The operator, which reconciles AgentPipelines, TrainingJobs, AgentModels and Promotions.
operator:
  # The most GPUs that all TrainingJobs together may hold. With null, there is no limit.
  gpuQuota: null
  # What the pods of those resources may be given. Whoever can create a resource can use all that is allowed here.
  allow:
    # The keys of pod annotations, in which `*` stands for any text, such as k8s.v1.cni.cncf.io/networks.
    annotations: []
    # The StorageClasses in which a pod may get a scratch volume.
    storageClasses: []
    # Whether training pods may use their nodes' own network. It violates the `baseline` Pod Security standard.
    hostNetwork: false
    # Whether training pods may have the capability IPC_LOCK. It violates the `baseline` Pod Security standard.
    lockMemory: false
  # This component has a fixed number of pods unless you enable autoscaling here.
  autoscaling: {enabled: false}
# The store service, which keeps trajectories, artifacts and the model registry.
store:
  # The most seconds that the database migration may take during an upgrade.
  migrationSeconds: 3600
  # Temporary S3 credentials for a token of the service account RELEASE-store, in place of an access key.
  workloadIdentity:
    # The STS server that gives the credentials, such as https://sts.eu-west-1.amazonaws.com. Setting it turns this on.
    stsUrl: ""
    # The role to ask for. Default: the one in AWS_ROLE_ARN, which EKS sets from the account's annotation.
    roleArn: ""
    # The audience that the STS server expects in the token.
    audience: sts.amazonaws.com
  # The service account RELEASE-store, which exists if it has annotations or `workloadIdentity` is on.
  serviceAccount:
    # Annotations for that account, such as eks.amazonaws.com/role-arn.
    annotations: {}
# The shared model service. It loads any checkpoint on demand, for evaluations, gates and requests that no AgentModel
# serves.
model:
  # The number of GPUs for each pod. With 1 or more, vLLM runs each checkpoint across them, in the CUDA image.
  gpus: 0
  # The number of pods of the model service.
  replicas: 1
  # This component has a fixed number of pods unless you enable autoscaling here.
  autoscaling: {enabled: false}
  # The CPU and memory requests and limits of each pod.
  resources:
    requests: {cpu: 2, memory: 4Gi}
    limits: {memory: 32Gi}
# The agent service, which answers questions by running episodes.
agent: {}
# The search service, which searches local corpora and the web.
search:
  # The CPU and memory requests and limits of each pod.
  resources:
    limits: {memory: 8Gi}
# The crawl service, which reads web pages.
crawl:
  # This service's environment variables. AFM_WORKERS is the number of processes that parse pages.
  settings: {AFM_WORKERS: 2}
  # The CPU and memory requests and limits of each pod.
  resources:
    limits: {memory: 4Gi}
# The sandbox service, which runs the model's code in nsjail.
sandbox:
  # The path of a copy of infra/seccomp/sandbox.json, relative to the kubelet's seccomp folder on each node.
  seccompProfile: afm/sandbox.json
  # The AppArmor profile, as {type: Localhost, localhostProfile: NAME}. Nodes with AppArmor need one, since its default
  # profile forbids mounts.
  appArmorProfile: {}
  # This service's environment variables. AFM_SANDBOX_WORKERS is the number of snippets that each pod runs at once.
  settings: {AFM_SANDBOX_WORKERS: 4}
  # The CPU and memory requests and limits of each pod.
  resources:
    requests: {cpu: 1}
    limits: {memory: 6Gi}
# The reward service, which checks answers with verifiers.
reward:
  # This service's environment variables. AFM_WORKERS is the number of processes that verify answers.
  settings: {AFM_WORKERS: 2}
  # The CPU and memory requests and limits of each pod.
  resources:
    limits: {memory: 4Gi}
# The tool service, which calls your own tools.
tools: {}
# The environment service, which holds the state of episodes. AFM_ENVIRONMENT_EPISODES bounds those of each pod.
environment:
  # The seconds that a stopping pod's open episodes are given to finish, in an upgrade or when the autoscaler removes
  # it. An episode that is still open then is unscored.
  stopSeconds: 1800
  # The CPU and memory requests and limits of each pod.
  resources:
    limits: {memory: 4Gi}
# The HTTP gateway, which serves the OpenAI-compatible routes.
gateway:
  # The type of the gateway's Service, such as ClusterIP or LoadBalancer.
  serviceType: ClusterIP
# The Celery workers that run batch jobs. With `replicas: 0`, each stage runs its own batches.
worker: {}

# Pods in which agents edit repositories and run commands. docs/guides/workspaces.md explains them.
workspaces:
  # Whether the environment service may make such pods. It makes them only in a namespace of their own.
  enabled: false
  # The name of that namespace, which the chart creates and removes. Default: NAMESPACE-RELEASE-workspaces.
  namespace: ""
  # The addresses of the Kubernetes API server's endpoints, such as 10.0.0.2/32, which the environment service may then
  # reach on the ports 443 and 6443. They are required while `networkPolicy.enabled` is true.
  apiServerCidrs: []
  # The RuntimeClass of the pods, such as one for gVisor or Kata. Default: the nodes' usual runtime.
  runtimeClass: ""
  # The image for tasks that need only a plain system with bash and Python. Default: the one that the task names.
  image: ""
  # The most memory in MiB that each pod may use. A task can ask for less.
  memoryMib: 4096
  # The most MiB of files that each pod may write. A task can ask for less.
  diskMib: 10240
  # The most cores that each pod may use. A task can ask for fewer. A pod reserves a quarter of its cores.
  cpus: 2
  # The most such pods that may exist at once. Further episodes wait.
  maxPods: 128

# Pods in which a team's own agent runs, one for each episode. docs/guides/own-agent.md explains them.
programs:
  # Whether the environment service may make such pods. It needs `workspaces.enabled`, and they share that section's
  # namespace, limits and quota.
  enabled: false
  # The names of the Secrets in that namespace which each project's programs may use, such as
  # `{default: [search-key]}`. Whoever may train in a project can read its Secrets.
  secrets: {}
  # Egress rules that let programs reach more than the gateway and public addresses, such as your own database.
  egress: []

# NetworkPolicies that limit who may call each component, and where it may connect.
networkPolicy:
  # Whether the chart creates the NetworkPolicies.
  enabled: true
  # The NetworkPolicy peers that may call the gateway, the agent service and AgentModels. Default: this namespace's
  # pods.
  clients:
    - podSelector: {}
  # The NetworkPolicy peers that may call every service, including the store.
  trustedClients: []
  # Egress rules that let the crawler reach more than public addresses, such as your own cache, a summariser or an
  # intranet site.
  crawlEgress: []
  # Egress rules that let environments reach more than public addresses, such as your own site or an MCP server.
  environmentEgress: []
  # The address ranges, such as 10.0.8.0/24, of the nodes on which training pods use the host's network. Anything on
  # those nodes may then connect to the services, the bundled S3 server and the broker.
  hostNetworkCidrs: []

# The StorageClass of the bundled servers' volumes. Default: the cluster's default class. The bundled servers below are
# for trials only: each has one replica and no backup.
storageClass: ""
# The bundled PostgreSQL database, which runs unless `existingSecrets.database` is set.
postgresql:
  # The container image of this server.
  image: docker.io/library/postgres:18
  # The size of this server's persistent volume.
  size: 8Gi
  # The CPU and memory requests and limits of each pod.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}
# The bundled S3 server for artifacts, which runs unless `existingSecrets.s3` is set.
seaweedfs:
  # The container image of this server.
  image: docker.io/chrislusf/seaweedfs:4.18
  # The size of this server's persistent volume.
  size: 50Gi
  # The CPU and memory requests and limits of each pod.
  resources:
    requests: {cpu: 250m, memory: 512Mi}
    limits: {memory: 4Gi}
# The bundled Valkey servers. The cache and the broker have one each, so that cache evictions never drop queued work.
valkey:
  # The container image of this server.
  image: docker.io/valkey/valkey:9.1
  # The memory in MiB that the cache may use before it evicts the least recently used entries.
  cacheMib: 1024
  # The CPU and memory requests and limits of each pod.
  resources:
    requests: {cpu: 50m, memory: 128Mi}
    limits: {memory: 2Gi}
