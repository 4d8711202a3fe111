# Generated from the recipe's models by `make stubs`.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations: {helm.sh/resource-policy: keep}
  name: agentpipelines.afm.dev
spec:
  group: afm.dev
  names:
    categories: [afm]
    kind: AgentPipeline
    plural: agentpipelines
    shortNames: [ap]
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - {jsonPath: .status.phase, name: Phase, priority: 0, type: string}
    - {jsonPath: .status.round, name: Round, priority: 0, type: integer}
    - {jsonPath: '.status.pending[0]', name: Stage, priority: 0, type: string}
    - {jsonPath: .status.candidate, name: Candidate, priority: 0, type: string}
    - {jsonPath: .status.decision, name: Decision, priority: 0, type: string}
    - {jsonPath: .spec.cluster.schedule, name: Schedule, priority: 1, type: string}
    - {jsonPath: .status.nextRound, name: Next, priority: 1, type: string}
    - {jsonPath: '.status.conditions[?(@.type=="Progressing")].message', name: Message, priority: 1, type: string}
    - {jsonPath: .metadata.creationTimestamp, name: Age, priority: 0, type: date}
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'A recipe: the stages from tasks to a served model.'
        properties:
          metadata:
            properties:
              name: {maxLength: 63, type: string}
            type: object
          spec:
            description: 'A recipe: the stages from tasks to a served model.'
            properties:
              agent:
                description: The agent settings (prompt, sampling, limits and tools) that the run's checkpoints carry.
                properties:
                  dialect:
                    description: "The text format in which the model plans, calls tools and answers. `native` is the model's own chat\ntemplate, and the others are written in tags. It also sets the defaults of `sampling`, `limits` and `tools`. Default: \"a2fm\"."
                    enum: [a2fm, web, mhqa, code, native]
                    type: string
                  instructions: {description: "The instructions that come before each question in the prompt, or in `native`, at the start of the system\nmessage. Default: a tag dialect's own, which describe the offered tools, and none in `native`.", maxLength: 1000000, nullable: true, type: string}
                  instructionsFile: {description: 'The path of a text file that holds the instructions. Set this or `instructions`, not both.', nullable: true, type: string}
                  limits:
                    description: The limits at which an episode is stopped.
                    properties:
                      contextLength: {description: "The most tokens that an episode's context may hold, counting the prompt, the model's text and tool results. Default: 8192.", maximum: 1048576, minimum: 16, type: integer}
                      errors: {description: "The limit on turns in one episode in which none of the model's tool calls could be run. Default: 10.", maximum: 1000, minimum: 1, type: integer}
                      outputTokens: {description: 'The most tokens that the model may generate in one episode, over all of its turns. Default: 8192.', maximum: 1048576, minimum: 1, type: integer}
                      seconds: {description: "The seconds that the model's code may run in one episode, in all. A service that does not answer for this long\ncounts as an outage. Default: 1200.", exclusiveMinimum: true, maximum: 3000, minimum: 0, type: number}
                      steps: {description: 'The most turns that the model may take in one episode. Default: 60.', maximum: 1000, minimum: 1, type: integer}
                      turnTokens: {description: "The most tokens that the model may generate in one turn. If unset, only the episode's limits apply.", maximum: 1048576, minimum: 1, nullable: true, type: integer}
                    type: object
                  program:
                    description: "Your own agent, inside which the model is distilled, trained, evaluated and gated. With it, `dialect` defaults to\n`native`. Default: the platform's agent loop."
                    nullable: true
                    properties:
                      command: {description: "The command that is started for each episode: a line for the shell, or a list of a program and its arguments.\nSet this or `url`.", nullable: true, x-kubernetes-preserve-unknown-fields: true}
                      env:
                        additionalProperties: {maxLength: 30000, pattern: '^[^\x00]*$', type: string}
                        description: Environment variables for the command. They are stored with the recipe, so put keys in `passEnv` or `secrets`.
                        maxProperties: 100
                        type: object
                      files:
                        description: "The paths of files or folders that hold the agent's code. When they change, the stages that use the agent run\nagain. A script that the command names counts without being listed."
                        items: {type: string}
                        maxItems: 100
                        type: array
                      folder: {description: "The folder in which the command starts on this machine. Default: the recipe's folder.", nullable: true, type: string}
                      image: {description: 'The container image from which the command runs on a cluster, in a new pod for each episode. It needs bash.', maxLength: 512, nullable: true, pattern: ^\S+$, type: string}
                      limits:
                        description: The limits of time, calls and tokens at which the program is stopped, and its episode is wrong.
                        properties:
                          calls: {description: 'The most calls to the model that the program may make for one task, including those of its sub-agents. Default: 100.', maximum: 1000, minimum: 1, type: integer}
                          outputTokens: {description: "The most tokens that the model may generate for one task, over all of the program's calls. Default: the model's\nown `limits.outputTokens`.", maximum: 1000000, minimum: 1, nullable: true, type: integer}
                          seconds: {description: 'The seconds that the program may take for one task. Time that it spends waiting for the model does not count. Default: 600.', exclusiveMinimum: true, maximum: 86400, minimum: 0, type: number}
                        type: object
                      passEnv:
                        description: "The names of environment variables that the command inherits, such as the key of one of its tools. It otherwise\ninherits only the likes of `PATH` and `HOME`. A pod inherits none."
                        items: {maxLength: 200, pattern: '^[A-Za-z_][A-Za-z0-9_]*$', type: string}
                        maxItems: 100
                        type: array
                      secrets:
                        description: "The names of Secrets whose keys become the command's environment variables on a cluster. The chart's value\n`programs.secrets` must list each for the project."
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      url: {description: 'The URL of an agent that is already running, to which each episode is posted. Set this or `command`.', maxLength: 2000, nullable: true, pattern: '^https?://[^\s/?#]+\S*$', type: string}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'env, passEnv, image and secrets are for a command, and an agent at a URL has its own', rule: '!has(self.url) || !has(self.env) && !has(self.passEnv) && !has(self.image) && !has(self.secrets)'}
                    - {message: 'secrets are given to a pod, which needs an image', rule: has(self.image) || !has(self.secrets) || self.secrets.size() == 0}
                  rationales:
                    description: "The sentence with which a reply starts before it names its mode, for each mode of the `a2fm` dialect. In\n`native`, the words with which a forced instant answer or forced thinking starts. Default: the dialect's own."
                    properties:
                      agentic: {maxLength: 512, type: string}
                      instant: {maxLength: 512, type: string}
                      reasoning: {maxLength: 512, type: string}
                    type: object
                  sampling:
                    description: How the model's tokens are sampled when it is evaluated and served.
                    properties:
                      frequencyPenalty: {description: "The amount subtracted from a token's logit for each time that the model has already generated it in this turn. Default: 0.0.", maximum: 2, minimum: -2, type: number}
                      presencePenalty: {description: 'The amount subtracted from the logit of any token that the model has already generated in this turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                      temperature: {description: 'The sampling temperature. Higher values give more varied text, and 0 always picks the likeliest token. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                      topP: {description: "Each token is drawn only from the likeliest tokens whose probabilities add up to this value. 1 allows every\ntoken. Default: 1.0.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                    type: object
                  tools:
                    description: The tools that the model may call, and how much of their results it is shown.
                    properties:
                      builtIn:
                        description: "Which of `remember`, `recall` and `summarise_context` mean the built-in tool even if one of your own tools has\nthe same name. Default: your own tool takes its place."
                        items:
                          enum: [remember, recall, summarise_context]
                          type: string
                        maxItems: 3
                        type: array
                      corpus: {description: "What the search tool searches: the name of an indexed corpus, an artifact's id, or `web`. Default: \"default\".", maxLength: 64, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      offered:
                        description: "The names of the tools that the model may call, both built-in ones and your own. The built-in `remember`,\n`recall` and `summarise_context` are offered only if they are listed here."
                        items: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_.-]*$', type: string}
                        maxItems: 64
                        type: array
                      pageCharacters: {description: "The most characters that the model is shown of a crawled page, of recalled notes, or of the result of one of\nyour own tools. Default: 4000.", maximum: 200000, minimum: 1, type: integer}
                      searchResults: {description: 'The number of results that one search shows to the model. Default: 5.', maximum: 100, minimum: 1, type: integer}
                      snippetCharacters: {description: "The most characters that the model is shown of each search result's snippet. Default: 400.", maximum: 20000, minimum: 1, type: integer}
                    type: object
                type: object
                x-kubernetes-validations:
                - {message: 'Set instructions or instructionsFile, not both', rule: '!has(self.instructions) || !has(self.instructionsFile)'}
              cluster:
                description: Where and when the stages run on Kubernetes. `afm run` ignores this section.
                properties:
                  pod:
                    description: The pod settings of the stages that do not train. Training pods also get its `secrets`, `env` and `volumes`.
                    properties:
                      annotations:
                        additionalProperties: {maxLength: 8192, type: string}
                        description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                        maxProperties: 20
                        type: object
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Environment variables for the pods. Put secret values in `secrets` instead.
                        maxProperties: 100
                        type: object
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        description: The labels that a node must have for the pods to run on it.
                        maxProperties: 50
                        type: object
                      resources:
                        description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                            maxProperties: 20
                            type: object
                        type: object
                      scratch:
                        description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                        nullable: true
                        properties:
                          size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                          storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        required: [size]
                        type: object
                      secrets:
                        description: The names of Secrets whose keys become environment variables in the pods.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      tolerations:
                        description: The node taints that the pods tolerate, as in Kubernetes.
                        items:
                          properties:
                            effect:
                              description: The taint effect that is tolerated. If unset, every effect is.
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                            operator:
                              description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                            value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      volumes:
                        description: Volumes of files for the pods to read, such as the recipe's task file.
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                  rl:
                    description: The nodes, GPUs and priority of the RL stage, given as a TrainingJob's fields. They replace `rl.workers`.
                    properties:
                      annotations:
                        additionalProperties: {maxLength: 8192, type: string}
                        description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                        maxProperties: 20
                        type: object
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Environment variables for the pods. Put secret values in `secrets` instead.
                        maxProperties: 100
                        type: object
                      gpusPerNode: {description: "The number of GPUs in each pod. Each runs one training rank, unless a sampler takes it. With 0, each pod runs one\nrank on its CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
                      hostNetwork: {description: "Whether the pods use their nodes' own network, which the chart must allow. Each then needs a node to itself, and\nno NetworkPolicy guards it. Default: false.", type: boolean}
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        description: The labels that a node must have for the pods to run on it.
                        maxProperties: 50
                        type: object
                      nodes: {description: 'The number of training pods. Several pods form one Ray cluster. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                      priority: {description: "The job's priority in the operator's queue. Jobs with a higher number start first. Default: 0.", maximum: 1000000, minimum: -1000000, type: integer}
                      priorityClassName: {description: 'The name of a Kubernetes PriorityClass for the pods, which its scheduler uses for preemption.', maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queue: {description: "The name of a Kueue LocalQueue. If it is set, Kueue admits the job in place of the operator's own queue.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queuePriorityClass: {description: The name of a Kueue WorkloadPriorityClass for the job. It needs `queue`., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      rdma:
                        description: "Makes NCCL use RDMA between the pods, and fail if it cannot. Ask for the adapters in `resources.limits`. If\nunset, NCCL may fall back to TCP."
                        nullable: true
                        properties:
                          lockMemory: {description: "Whether the pods get the capability IPC_LOCK, which the chart must allow. RDMA needs it on nodes that limit the\nlocked memory of containers. Default: false.", type: boolean}
                          ncclNet: {description: "The only network that NCCL may use between pods, as its variable NCCL_NET names it: `IB` for InfiniBand and RoCE,\nor the name of a plugin in the image. Default: \"IB\".", maxLength: 64, pattern: '^[A-Za-z][A-Za-z0-9 _-]*$', type: string}
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .ncclNet, message: 'Socket is TCP: leave out rdma to use it', rule: "!has(self.ncclNet) || !self.ncclNet.matches('(?i)^socket$')"}
                      resources:
                        description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                            maxProperties: 20
                            type: object
                        type: object
                      retries: {description: "How many times the job is restarted after it fails, or after a pod is evicted for its use of storage or memory.\nPreemption, lost pods and suspension do not count. Default: 3.", maximum: 1000, minimum: 0, type: integer}
                      samplers:
                        description: "The servers that sample RL's rollouts, in a pool of pods or on GPUs of the first pod. If unset, the first pod\nsamples on the device of a trainer."
                        nullable: true
                        properties:
                          gpusEach: {description: 'The number of GPUs for each vLLM server. With several, it uses tensor parallelism. Default: 1.', maximum: 64, minimum: 1, type: integer}
                          nodes: {description: "The number of pods that only sample, in addition to the training pods and with the same GPUs and settings. If\nunset, the samplers take GPUs of the first training pod.", maximum: 256, minimum: 1, nullable: true, type: integer}
                          replicas: {description: 'The number of vLLM servers that sample rollouts, in each pod that samples. Default: 1.', maximum: 64, minimum: 1, type: integer}
                        type: object
                      scratch:
                        description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                        nullable: true
                        properties:
                          size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                          storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        required: [size]
                        type: object
                      secrets:
                        description: The names of Secrets whose keys become environment variables in the pods.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      sharedMemory: {description: "The size of each pod's `/dev/shm`. The part that is in use counts towards the pod's memory. Default: \"2Gi\".", pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                      startSeconds: {description: "The seconds after admission within which all pods must start. Otherwise they are removed, and the job waits\nagain. Default: 600.", maximum: 86400, minimum: 1, type: integer}
                      stopSeconds: {description: 'The seconds that a pod which must stop is given to save its state. Default: 300.', maximum: 86400, minimum: 1, type: integer}
                      tolerations:
                        description: The node taints that the pods tolerate, as in Kubernetes.
                        items:
                          properties:
                            effect:
                              description: The taint effect that is tolerated. If unset, every effect is.
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                            operator:
                              description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                            value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      volumes:
                        description: Volumes of files for the pods to read, such as the recipe's task file.
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .samplers, message: "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on", rule: '!has(self.samplers) || has(self.samplers.nodes) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) <= (has(self.gpusPerNode) ? self.gpusPerNode : 0) && (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) < (has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0)'}
                    - {fieldPath: .samplers, message: 'With nodes, replicas times gpusEach must equal gpusPerNode, or be 1 if that is 0', rule: '!has(self.samplers) || !has(self.samplers.nodes) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) == ((has(self.gpusPerNode) ? self.gpusPerNode : 0) > 0 ? (has(self.gpusPerNode) ? self.gpusPerNode : 0) : 1)'}
                    - {fieldPath: .env, message: 'With rdma, set NCCL_NET as rdma.ncclNet', rule: "!has(self.rdma) || !has(self.env) || !('NCCL_NET' in self.env)"}
                    - {fieldPath: .nodes, message: nodes times gpusPerNode is at most 1024, rule: '(has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0) <= 1024'}
                    - {fieldPath: .queuePriorityClass, message: queuePriorityClass needs a queue, rule: has(self.queue) || !has(self.queuePriorityClass)}
                  rollout:
                    description: How a new version takes over the traffic, given as a Promotion's canary steps, limits and approval.
                    properties:
                      limits:
                        description: How much worse than the incumbent the candidate may be in a canary step before the traffic goes back.
                        properties:
                          costRatio: {description: "The highest allowed ratio of the candidate's mean cost per answer to the incumbent's. Default: 1.25.", exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                          errorRateIncrease: {description: "The most by which the candidate's error rate may exceed the incumbent's. 0.02 is two percentage points. Default: 0.02.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                          formatRateDrop: {description: "The most by which the candidate's share of well-formed answers may be below the incumbent's. 0.05 is five\npercentage points. Default: 0.05.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                          latencyPercentile: {description: "The percentile at which the two versions' latencies are compared. Default: 95.", maximum: 99, minimum: 50, type: integer}
                          latencyRatio: {description: "The highest allowed ratio of the candidate's latency to the incumbent's, at `latencyPercentile`. Default: 1.5.", exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                        type: object
                      needsApproval: {description: 'If true, a candidate that passes the gate waits until someone sets `action: approve` on the Promotion. Default: false.', type: boolean}
                      readySeconds: {description: "The most seconds to wait for the candidate's pods to start and a step's traffic split to take effect. Default: 1800.", maximum: 2592000, minimum: 0, type: integer}
                      steps:
                        description: "The canary steps, which give the candidate a share of live traffic. With no steps, or no incumbent, the alias\nmoves as soon as the gate is passed."
                        items:
                          properties:
                            minRequests: {description: 'The fewest requests that the candidate must receive before the step can pass. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                            patienceSeconds: {description: 'The earlier name of `timeoutSeconds`, which still works.', maximum: 2592000, minimum: 0, type: integer}
                            seconds: {description: 'The minimum length of the step in seconds. It ends sooner only if the candidate is clearly worse. Default: 300.', maximum: 2592000, minimum: 0, type: integer}
                            timeoutSeconds: {description: "The seconds that the step may wait for enough traffic after `seconds` has passed. It then ends as\ninconclusive. Its earlier name, `patienceSeconds`, still works. Default: 3600.", maximum: 2592000, minimum: 0, type: integer}
                            weight: {description: The percentage of requests that the candidate receives during this step., maximum: 100, minimum: 1, type: integer}
                          required: [weight]
                          type: object
                          x-kubernetes-validations:
                          - {message: 'timeoutSeconds and patienceSeconds are two names of one setting, and their values differ. Set only timeoutSeconds', rule: '!has(self.timeoutSeconds) || !has(self.patienceSeconds) || self.timeoutSeconds == self.patienceSeconds'}
                        maxItems: 20
                        type: array
                      surge: {description: "Whether the candidate gets additional replicas. Set it to false if there is no spare GPU, and they are taken from\nthe incumbent's. Default: true.", type: boolean}
                    type: object
                  schedule: {description: "A cron schedule of five fields on which the pipeline runs again. If unset, it runs once for each change of the\nspec.", maxLength: 200, nullable: true, pattern: '^[0-9A-Za-z*/,#-]+( +[0-9A-Za-z*/,#-]+){4}$', type: string}
                  serving:
                    description: The replicas and GPUs that serve the trained model, given as an AgentModel's fields.
                    properties:
                      agents:
                        description: The settings of the agent pods, which receive the requests and run the episodes.
                        properties:
                          annotations:
                            additionalProperties: {maxLength: 8192, type: string}
                            description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                            maxProperties: 20
                            type: object
                          autoscaling:
                            description: Lets the number of pods follow the load. If unset, it stays at `replicas`.
                            nullable: true
                            properties:
                              maxReplicas: {description: The most replicas that the autoscaler may run., maximum: 1000, minimum: 1, type: integer}
                              metric: {description: "The metric to scale on: `cpu`, or the name of a pod metric in the cluster's custom metrics API. Default: \"cpu\".", maxLength: 512, type: string}
                              target: {description: "The mean value per pod that the autoscaler aims for. For `cpu`, it is a percentage of the pod's CPU request. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                            required: [maxReplicas]
                            type: object
                          env:
                            additionalProperties: {maxLength: 32768, type: string}
                            description: Environment variables for the pods. Put secret values in `secrets` instead.
                            maxProperties: 100
                            type: object
                          nodeSelector:
                            additionalProperties: {maxLength: 512, type: string}
                            description: The labels that a node must have for the pods to run on it.
                            maxProperties: 50
                            type: object
                          replicas: {description: 'The number of pods to run. With `autoscaling`, it is the minimum. Default: 1.', maximum: 1000, minimum: 1, type: integer}
                          resources:
                            description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                            properties:
                              limits:
                                additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                                description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                                maxProperties: 20
                                type: object
                              requests:
                                additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                                description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                                maxProperties: 20
                                type: object
                            type: object
                          scratch:
                            description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                            nullable: true
                            properties:
                              size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                              storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            required: [size]
                            type: object
                          secrets:
                            description: The names of Secrets whose keys become environment variables in the pods.
                            items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            maxItems: 20
                            type: array
                          stopSeconds: {description: 'The most seconds that a stopping pod waits for its running calls to finish. Default: 1200.', maximum: 3600, minimum: 0, type: integer}
                          tolerations:
                            description: The node taints that the pods tolerate, as in Kubernetes.
                            items:
                              properties:
                                effect:
                                  description: The taint effect that is tolerated. If unset, every effect is.
                                  enum: [NoSchedule, PreferNoSchedule, NoExecute]
                                  nullable: true
                                  type: string
                                key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                                operator:
                                  description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                                  enum: [Equal, Exists]
                                  nullable: true
                                  type: string
                                tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                                value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                              type: object
                            maxItems: 50
                            type: array
                          volumes:
                            description: Volumes of files for the pods to read, such as the recipe's task file.
                            items:
                              description: Files to read, such as a recipe's tasks.
                              properties:
                                claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                                configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                                mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                              type: object
                              x-kubernetes-validations:
                              - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                            maxItems: 20
                            type: array
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
                      annotations:
                        additionalProperties: {maxLength: 8192, type: string}
                        description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                        maxProperties: 20
                        type: object
                      autoscaling:
                        description: Lets the number of pods follow the load. If unset, it stays at `replicas`.
                        nullable: true
                        properties:
                          maxReplicas: {description: The most replicas that the autoscaler may run., maximum: 1000, minimum: 1, type: integer}
                          metric: {description: "The metric to scale on: `cpu`, or the name of a pod metric in the cluster's custom metrics API. Default: \"cpu\".", maxLength: 512, type: string}
                          target: {description: "The mean value per pod that the autoscaler aims for. For `cpu`, it is a percentage of the pod's CPU request. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                        required: [maxReplicas]
                        type: object
                      drainSeconds: {description: "The seconds that a version's pods stay after it stops receiving requests, so that running episodes can finish. Default: 60.", maximum: 3600, minimum: 0, type: integer}
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Environment variables for the pods. Put secret values in `secrets` instead.
                        maxProperties: 100
                        type: object
                      gpus: {description: "The number of GPUs for each replica. With 1 or more, vLLM runs the model across them. With 0, the embedded engine\nruns it on CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        description: The labels that a node must have for the pods to run on it.
                        maxProperties: 50
                        type: object
                      replicas: {description: 'The number of pods to run. With `autoscaling`, it is the minimum. Default: 1.', maximum: 1000, minimum: 1, type: integer}
                      resources:
                        description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                            maxProperties: 20
                            type: object
                        type: object
                      scratch:
                        description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                        nullable: true
                        properties:
                          size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                          storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        required: [size]
                        type: object
                      secrets:
                        description: The names of Secrets whose keys become environment variables in the pods.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      startSeconds: {description: 'The seconds that a pod is given to download and load the checkpoint, and to answer a test question. Default: 1800.', maximum: 3500, minimum: 10, type: integer}
                      stopSeconds: {description: 'The most seconds that a stopping pod waits for its running calls to finish. Default: 1200.', maximum: 3600, minimum: 0, type: integer}
                      surge: {description: 'Whether new pods may start while all the old ones still run. Set it to false if there is no spare GPU. Default: true.', type: boolean}
                      tolerations:
                        description: The node taints that the pods tolerate, as in Kubernetes.
                        items:
                          properties:
                            effect:
                              description: The taint effect that is tolerated. If unset, every effect is.
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                            operator:
                              description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                            value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      vllmArguments:
                        description: Additional command-line arguments for vLLM, with one word in each entry.
                        items: {maxLength: 512, type: string}
                        maxItems: 100
                        type: array
                      volumes:
                        description: Volumes of files for the pods to read, such as the recipe's task file.
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
                  sft:
                    description: The nodes, GPUs and priority of the SFT stage, given as a TrainingJob's fields. They replace `sft.workers`.
                    properties:
                      annotations:
                        additionalProperties: {maxLength: 8192, type: string}
                        description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                        maxProperties: 20
                        type: object
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Environment variables for the pods. Put secret values in `secrets` instead.
                        maxProperties: 100
                        type: object
                      gpusPerNode: {description: "The number of GPUs in each pod. Each runs one training rank, unless a sampler takes it. With 0, each pod runs one\nrank on its CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
                      hostNetwork: {description: "Whether the pods use their nodes' own network, which the chart must allow. Each then needs a node to itself, and\nno NetworkPolicy guards it. Default: false.", type: boolean}
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        description: The labels that a node must have for the pods to run on it.
                        maxProperties: 50
                        type: object
                      nodes: {description: 'The number of training pods. Several pods form one Ray cluster. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                      priority: {description: "The job's priority in the operator's queue. Jobs with a higher number start first. Default: 0.", maximum: 1000000, minimum: -1000000, type: integer}
                      priorityClassName: {description: 'The name of a Kubernetes PriorityClass for the pods, which its scheduler uses for preemption.', maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queue: {description: "The name of a Kueue LocalQueue. If it is set, Kueue admits the job in place of the operator's own queue.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queuePriorityClass: {description: The name of a Kueue WorkloadPriorityClass for the job. It needs `queue`., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      rdma:
                        description: "Makes NCCL use RDMA between the pods, and fail if it cannot. Ask for the adapters in `resources.limits`. If\nunset, NCCL may fall back to TCP."
                        nullable: true
                        properties:
                          lockMemory: {description: "Whether the pods get the capability IPC_LOCK, which the chart must allow. RDMA needs it on nodes that limit the\nlocked memory of containers. Default: false.", type: boolean}
                          ncclNet: {description: "The only network that NCCL may use between pods, as its variable NCCL_NET names it: `IB` for InfiniBand and RoCE,\nor the name of a plugin in the image. Default: \"IB\".", maxLength: 64, pattern: '^[A-Za-z][A-Za-z0-9 _-]*$', type: string}
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .ncclNet, message: 'Socket is TCP: leave out rdma to use it', rule: "!has(self.ncclNet) || !self.ncclNet.matches('(?i)^socket$')"}
                      resources:
                        description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                            maxProperties: 20
                            type: object
                        type: object
                      retries: {description: "How many times the job is restarted after it fails, or after a pod is evicted for its use of storage or memory.\nPreemption, lost pods and suspension do not count. Default: 3.", maximum: 1000, minimum: 0, type: integer}
                      samplers:
                        description: "The servers that sample RL's rollouts, in a pool of pods or on GPUs of the first pod. If unset, the first pod\nsamples on the device of a trainer."
                        nullable: true
                        properties:
                          gpusEach: {description: 'The number of GPUs for each vLLM server. With several, it uses tensor parallelism. Default: 1.', maximum: 64, minimum: 1, type: integer}
                          nodes: {description: "The number of pods that only sample, in addition to the training pods and with the same GPUs and settings. If\nunset, the samplers take GPUs of the first training pod.", maximum: 256, minimum: 1, nullable: true, type: integer}
                          replicas: {description: 'The number of vLLM servers that sample rollouts, in each pod that samples. Default: 1.', maximum: 64, minimum: 1, type: integer}
                        type: object
                      scratch:
                        description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                        nullable: true
                        properties:
                          size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                          storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        required: [size]
                        type: object
                      secrets:
                        description: The names of Secrets whose keys become environment variables in the pods.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      sharedMemory: {description: "The size of each pod's `/dev/shm`. The part that is in use counts towards the pod's memory. Default: \"2Gi\".", pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                      startSeconds: {description: "The seconds after admission within which all pods must start. Otherwise they are removed, and the job waits\nagain. Default: 600.", maximum: 86400, minimum: 1, type: integer}
                      stopSeconds: {description: 'The seconds that a pod which must stop is given to save its state. Default: 300.', maximum: 86400, minimum: 1, type: integer}
                      tolerations:
                        description: The node taints that the pods tolerate, as in Kubernetes.
                        items:
                          properties:
                            effect:
                              description: The taint effect that is tolerated. If unset, every effect is.
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                            operator:
                              description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                            value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      volumes:
                        description: Volumes of files for the pods to read, such as the recipe's task file.
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .samplers, message: "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on", rule: '!has(self.samplers) || has(self.samplers.nodes) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) <= (has(self.gpusPerNode) ? self.gpusPerNode : 0) && (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) < (has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0)'}
                    - {fieldPath: .samplers, message: 'With nodes, replicas times gpusEach must equal gpusPerNode, or be 1 if that is 0', rule: '!has(self.samplers) || !has(self.samplers.nodes) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) == ((has(self.gpusPerNode) ? self.gpusPerNode : 0) > 0 ? (has(self.gpusPerNode) ? self.gpusPerNode : 0) : 1)'}
                    - {fieldPath: .env, message: 'With rdma, set NCCL_NET as rdma.ncclNet', rule: "!has(self.rdma) || !has(self.env) || !('NCCL_NET' in self.env)"}
                    - {fieldPath: .nodes, message: nodes times gpusPerNode is at most 1024, rule: '(has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0) <= 1024'}
                    - {fieldPath: .queuePriorityClass, message: queuePriorityClass needs a queue, rule: has(self.queue) || !has(self.queuePriorityClass)}
                  suspend: {description: "If true, the running stage stops and no other starts. Serving continues, and so does a Promotion that has\nbegun. Default: false.", type: boolean}
                  timeZone: {description: 'The time zone of `schedule`, as an IANA name such as `Europe/Paris`. Default: "UTC".', maxLength: 64, pattern: '^[A-Za-z][A-Za-z0-9_+/-]*$', type: string}
                type: object
              distill:
                description: The distillation stage, in which a teacher solves the training tasks to make a data set.
                nullable: true
                properties:
                  concurrency: {description: 'The number of tasks that the teacher works on at the same time. Default: 32.', maximum: 4096, minimum: 1, type: integer}
                  filters:
                    description: The quality filters that teacher runs must pass to enter the data set, for each mode.
                    properties:
                      agentic:
                        description: The quality filters for teacher runs in agentic mode.
                        properties:
                          correctedRepeats: {description: 'The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data. Default: 2.', maximum: 100, minimum: 1, type: integer}
                          lowCheck: {description: "The team scores its own answer before giving it. A teacher run whose first score was at most this, and which\nstill ended correct, counts as self-corrected. Default: 2.", maximum: 3, minimum: 1, type: integer}
                          maxRepeatedCalls: {description: 'A teacher run is dropped if more of its calls of built-in tools than this repeat an earlier call. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                          maxWords: {description: "A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not\ncounted.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minInteractions: {description: "A teacher run is dropped if fewer tool calls than this ran in it. Default: 5, but 1 for a scripted teacher,\nand 0 for a program or the `native` dialect.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minScore: {description: 'The lowest verifier score, from 0 to 1, at which a correct teacher run is kept. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                          minWords: {description: "A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not\ncounted. Default: 0.", maximum: 100000000, minimum: 0, type: integer}
                          unreflectedShare: {description: "The share of teacher runs with no reflection step that is kept. Default: 0.5, but 0 for maths and code, and 1 for\na scripted teacher, a program or the `native` dialect.", maximum: 1, minimum: 0, nullable: true, type: number}
                        type: object
                      instant:
                        description: The quality filters for teacher runs in instant mode.
                        properties:
                          correctedRepeats: {description: 'The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data. Default: 2.', maximum: 100, minimum: 1, type: integer}
                          lowCheck: {description: "The team scores its own answer before giving it. A teacher run whose first score was at most this, and which\nstill ended correct, counts as self-corrected. Default: 2.", maximum: 3, minimum: 1, type: integer}
                          maxWords: {description: "A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not\ncounted.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minScore: {description: 'The lowest verifier score, from 0 to 1, at which a correct teacher run is kept. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                          minWords: {description: "A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not\ncounted. Default: 0.", maximum: 100000000, minimum: 0, type: integer}
                        type: object
                      reasoning:
                        description: The quality filters for teacher runs in reasoning mode.
                        properties:
                          correctedRepeats: {description: 'The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data. Default: 2.', maximum: 100, minimum: 1, type: integer}
                          lowCheck: {description: "The team scores its own answer before giving it. A teacher run whose first score was at most this, and which\nstill ended correct, counts as self-corrected. Default: 2.", maximum: 3, minimum: 1, type: integer}
                          maxWords: {description: "A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not\ncounted.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minScore: {description: 'The lowest verifier score, from 0 to 1, at which a correct teacher run is kept. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                          minWords: {description: "A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not\ncounted. Default: 0.", maximum: 100000000, minimum: 0, type: integer}
                        type: object
                    type: object
                  imports:
                    description: Files of teacher runs that you already have. They can be used alone, or together with a team or a teacher.
                    items:
                      properties:
                        encoding: {description: 'The text encoding of the file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                        file: {description: The path of a file of teacher runs that another agent or tool recorded., nullable: true, type: string}
                        layout:
                          description: "The format of the file's rows. Default: detected for each row."
                          enum: [messages, smolagents, alpaca]
                          nullable: true
                          type: string
                        rollouts: {description: "The name under which you recorded rollouts through the SDK, to use in place of `file`. Each one's reward is its\nscore. It needs the `native` dialect.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                        trusted: {description: "Whether an imported teacher run counts as correct when there is no known answer to check it against. Default:\ntrue for a file in the `native` dialect, otherwise false.", nullable: true, type: boolean}
                      type: object
                      x-kubernetes-validations:
                      - {message: Set file or rollouts, rule: has(self.file) != has(self.rollouts)}
                      - {message: layout and encoding are a file's, rule: has(self.file) || !has(self.layout) && !has(self.encoding)}
                    maxItems: 1000
                    type: array
                  maxDollars: {description: "The most dollars that the teacher may spend, over all restarts. Tasks that have started are finished, so the cost\ncan go over by that of `concurrency` tasks.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                  maxTasks: {description: 'The most training tasks that the teacher works on. Default: all of them.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                  options: {description: Options that are passed to the scripted teacher. Each teacher defines its own., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                  overlap:
                    description: How training questions that overlap with held-out questions are found and dropped.
                    properties:
                      sets:
                        description: "More task files, such as benchmarks, to keep out of the data set. The recipe's own validation and test tasks are\nalways kept out."
                        items:
                          properties:
                            answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                            contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                            encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                            file: {description: The path of a task file whose questions must stay out of the training data., type: string}
                            include:
                              description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                              items: {maxLength: 512, minLength: 1, type: string}
                              maxItems: 100
                              type: array
                            preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                            questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                            sheets:
                              description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                              items: {maxLength: 512, minLength: 1, type: string}
                              maxItems: 100
                              type: array
                            solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                            sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                            tagKeys:
                              description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                              items: {maxLength: 512, minLength: 1, type: string}
                              maxItems: 16
                              type: array
                          required: [file]
                          type: object
                        maxItems: 100
                        type: array
                      share: {description: "A training question is dropped if it contains at least this share of a held-out question's passages. Default: 0.5.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                      words: {description: 'The length in words of the passages (n-grams) that are compared to find overlap. Default: 13.', maximum: 100, minimum: 3, type: integer}
                    type: object
                  rlSelection:
                    description: Sets hard tasks aside for RL, chosen by a model's pass rate. It needs a `team`.
                    nullable: true
                    properties:
                      maxPassRate: {description: "A task is chosen for RL only if the model's pass rate on it, from 0 to 1, is at most this. Default: 0.3.", maximum: 1, minimum: 0, type: number}
                      model: {description: "The model whose pass rate measures how hard a task is. Default: the team's model for reasoning mode.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      tasks: {description: The number of hard training tasks to set aside for RL., maximum: 100000000, minimum: 1, type: integer}
                      tries: {description: 'The number of answers that are sampled for each task, without tools, to measure its pass rate. Default: 32.', maximum: 64, minimum: 1, type: integer}
                    required: [tasks]
                    type: object
                  routing:
                    description: How each task is attempted in several modes, and which of its teacher runs are kept.
                    properties:
                      alwaysSolvedShare: {description: "The share of very easy tasks that is kept in the data set. A task is very easy if its best mode solved it in\nevery one of several teacher runs. Default: 0.25.", maximum: 1, minimum: 0, type: number}
                      modes:
                        description: "The modes in which the team attempts each task. Default: all of the student's modes."
                        items:
                          enum: [instant, reasoning, agentic]
                          type: string
                        maxItems: 3
                        minItems: 1
                        nullable: true
                        type: array
                      runsPerTask: {description: "The most teacher runs of one task that are kept in the data set. In the `native` dialect, it limits imported\nconversations only if it is set. Default: 1.", maximum: 64, minimum: 1, type: integer}
                      tries: {description: "The number of teacher runs made of each task in each mode. Default: 4 for the `a2fm` and `native` dialects,\nbut 1 for the others and for a program.", maximum: 64, minimum: 1, nullable: true, type: integer}
                    type: object
                  teacher: {description: "The name of a scripted teacher, such as `rehearsal`, that solves the training tasks in place of a team. With\n`solution`, each environment's own solution does.", maxLength: 512, nullable: true, type: string}
                  team:
                    description: "A team of teacher agents, played by real models, that solves the training tasks. In an environment, its model for\nagentic mode works alone, with no reviewer."
                    nullable: true
                    properties:
                      fold: {description: "Whether the work of `program`'s agents is folded into one trajectory, from which the student learns to work\nalone. Otherwise each of their conversations is kept as it was. Default: true unless `agent.program` is set.", nullable: true, type: boolean}
                      maxRounds: {description: "The most rounds of thinking and tool calls that the team may spend on one task. `agent.limits.steps` also limits\nthem. A program has limits of its own. Default: 20.", maximum: 1000, minimum: 1, type: integer}
                      model: {description: "The model that plays the team's roles: `chat/NAME` for an entry of `AFM_CHAT_MODELS`, or a registered version.", maxLength: 512, minLength: 1, type: string}
                      modelPrices:
                        additionalProperties:
                          description: Prices in dollars. The default token prices are those of the A²FM paper.
                          properties:
                            inputPerThousand: {description: 'The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results. Default: 0.00028.', minimum: 0, type: number}
                            outputPerThousand: {description: 'The price in dollars of 1,000 tokens that the model generates. Default: 0.00084.', minimum: 0, type: number}
                            toolFees:
                              additionalProperties: {minimum: 0, type: number}
                              description: The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free.
                              type: object
                          type: object
                        description: Token prices for individual teacher models, by the model's name. They replace `prices` for those models.
                        maxProperties: 100
                        type: object
                      modes:
                        description: 'A different teacher model for some modes, such as `{reasoning: chat/reasoner}`.'
                        properties:
                          agentic: {maxLength: 512, minLength: 1, type: string}
                          instant: {maxLength: 512, minLength: 1, type: string}
                          reasoning: {maxLength: 512, minLength: 1, type: string}
                        type: object
                      prices:
                        description: "The prices of the teachers' tokens and tools. Set them to what you really pay, since `maxDollars` is counted with\nthem."
                        properties:
                          inputPerThousand: {description: 'The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results. Default: 0.00028.', minimum: 0, type: number}
                          outputPerThousand: {description: 'The price in dollars of 1,000 tokens that the model generates. Default: 0.00084.', minimum: 0, type: number}
                          toolFees:
                            additionalProperties: {minimum: 0, type: number}
                            description: The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free.
                            type: object
                        type: object
                      program:
                        description: "Your own system of agents, which works in place of the built-in roles, with `model` answering all of its calls.\nDefault: `agent.program`, if that is set."
                        nullable: true
                        properties:
                          command: {description: "The command that is started for each episode: a line for the shell, or a list of a program and its arguments.\nSet this or `url`.", nullable: true, x-kubernetes-preserve-unknown-fields: true}
                          env:
                            additionalProperties: {maxLength: 30000, pattern: '^[^\x00]*$', type: string}
                            description: Environment variables for the command. They are stored with the recipe, so put keys in `passEnv` or `secrets`.
                            maxProperties: 100
                            type: object
                          files:
                            description: "The paths of files or folders that hold the agent's code. When they change, the stages that use the agent run\nagain. A script that the command names counts without being listed."
                            items: {type: string}
                            maxItems: 100
                            type: array
                          folder: {description: "The folder in which the command starts on this machine. Default: the recipe's folder.", nullable: true, type: string}
                          image: {description: 'The container image from which the command runs on a cluster, in a new pod for each episode. It needs bash.', maxLength: 512, nullable: true, pattern: ^\S+$, type: string}
                          limits:
                            description: The limits of time, calls and tokens at which the program is stopped, and its episode is wrong.
                            properties:
                              calls: {description: 'The most calls to the model that the program may make for one task, including those of its sub-agents. Default: 100.', maximum: 1000, minimum: 1, type: integer}
                              outputTokens: {description: "The most tokens that the model may generate for one task, over all of the program's calls. Default: the model's\nown `limits.outputTokens`.", maximum: 1000000, minimum: 1, nullable: true, type: integer}
                              seconds: {description: 'The seconds that the program may take for one task. Time that it spends waiting for the model does not count. Default: 600.', exclusiveMinimum: true, maximum: 86400, minimum: 0, type: number}
                            type: object
                          passEnv:
                            description: "The names of environment variables that the command inherits, such as the key of one of its tools. It otherwise\ninherits only the likes of `PATH` and `HOME`. A pod inherits none."
                            items: {maxLength: 200, pattern: '^[A-Za-z_][A-Za-z0-9_]*$', type: string}
                            maxItems: 100
                            type: array
                          secrets:
                            description: "The names of Secrets whose keys become the command's environment variables on a cluster. The chart's value\n`programs.secrets` must list each for the project."
                            items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            maxItems: 20
                            type: array
                          url: {description: 'The URL of an agent that is already running, to which each episode is posted. Set this or `command`.', maxLength: 2000, nullable: true, pattern: '^https?://[^\s/?#]+\S*$', type: string}
                        type: object
                        x-kubernetes-validations:
                        - {message: 'env, passEnv, image and secrets are for a command, and an agent at a URL has its own', rule: '!has(self.url) || !has(self.env) && !has(self.passEnv) && !has(self.image) && !has(self.secrets)'}
                        - {message: 'secrets are given to a pod, which needs an image', rule: has(self.image) || !has(self.secrets) || self.secrets.size() == 0}
                      reflectEvery: {description: "The number of rounds of tool calls between the team's reflections on its progress. 0 turns reflection off.\nDefault: 1 for the `code` dialect, otherwise 2.", maximum: 1000, minimum: 0, nullable: true, type: integer}
                      replyTokens: {description: "The most tokens in one reply of a teacher model, limited to half of its context. If a prompt does not fit in the\nrest, its oldest tool results are left out. Default: 4096.", maximum: 1048576, minimum: 16, type: integer}
                      retries: {description: "How many times a teacher model is asked again when its reply is cut off or lacks the line that its role must\nwrite, such as `ANSWER:`. A refusal lacks that line too. Default: 2.", maximum: 10, minimum: 0, type: integer}
                      review: {description: 'Whether a reviewer model reads each correct teacher run to check that it followed the instructions. Default: true.', type: boolean}
                      roles:
                        description: 'A different teacher model for some roles, such as `{planner: chat/large}`. It takes precedence over `modes`.'
                        properties:
                          code: {maxLength: 512, minLength: 1, type: string}
                          crawl: {maxLength: 512, minLength: 1, type: string}
                          planner: {maxLength: 512, minLength: 1, type: string}
                          reflector: {maxLength: 512, minLength: 1, type: string}
                          reviewer: {maxLength: 512, minLength: 1, type: string}
                          search: {maxLength: 512, minLength: 1, type: string}
                          solver: {maxLength: 512, minLength: 1, type: string}
                          thinker: {maxLength: 512, minLength: 1, type: string}
                          tool: {maxLength: 512, minLength: 1, type: string}
                          verifier: {maxLength: 512, minLength: 1, type: string}
                        type: object
                      sampling:
                        description: How the teacher models' tokens are sampled.
                        properties:
                          frequencyPenalty: {description: "The amount subtracted from a token's logit for each time that the model has already generated it in this turn. Default: 0.0.", maximum: 2, minimum: -2, type: number}
                          presencePenalty: {description: 'The amount subtracted from the logit of any token that the model has already generated in this turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                          temperature: {description: 'The sampling temperature. Higher values give more varied text, and 0 always picks the likeliest token. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                          topP: {description: "Each token is drawn only from the likeliest tokens whose probabilities add up to this value. 1 allows every\ntoken. Default: 1.0.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                        type: object
                    required: [model]
                    type: object
                type: object
                x-kubernetes-validations:
                - {message: 'Set team or teacher, not both', rule: '!has(self.team) || !has(self.teacher)'}
                - {message: 'Set team, teacher or imports', rule: has(self.team) || has(self.teacher) || has(self.imports) && self.imports.size() > 0}
                - {fieldPath: .options, message: are a scripted teacher's, rule: has(self.teacher) || !has(self.options) || size(dyn(self.options)) == 0}
                - {message: 'rlSelection, routing.modes and routing.tries need a team', rule: 'has(self.team) || !has(self.rlSelection) && !has(self.?routing.modes) && !has(self.?routing.tries)'}
              environments:
                description: "A list of the environments that the run trains and tests in. Each keeps state for an episode, has tools of\nits own, and can score the episode."
                items:
                  properties:
                    answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                    contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                    encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                    file: {description: "The path of a task file whose tasks run in this environment. Default: the rows of `tasks.file` that name it, or\nelse the tasks that the environment lists.", nullable: true, type: string}
                    include:
                      description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                      items: {maxLength: 512, minLength: 1, type: string}
                      maxItems: 100
                      type: array
                    name: {description: 'The name of a built-in environment, or of one that a package installs under `afm.environments`.', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                    options: {description: "Options that are passed to the environment. Each environment defines its own, and a task's row can replace\nthem one by one.", type: object, x-kubernetes-preserve-unknown-fields: true}
                    preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                    questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                    seeds:
                      description: "Starts each task from many seeds, and holds out seeds in place of tasks. It is on by default only for an\nenvironment that lists no tasks."
                      nullable: true
                      properties:
                        test: {description: 'The number of further seeds for each task, which are held out for the evaluation and the gate. Default: 200.', maximum: 1000000, minimum: 0, type: integer}
                        train: {description: "The number of seeds from which each of the environment's tasks is started for training. Default: 1000.", maximum: 1000000, minimum: 0, type: integer}
                        validation: {description: "The number of further seeds for each task, which are held out to choose RL's checkpoint. Default: 50.", maximum: 1000000, minimum: 0, type: integer}
                      type: object
                    sheets:
                      description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                      items: {maxLength: 512, minLength: 1, type: string}
                      maxItems: 100
                      type: array
                    slice: {description: "The tag of this environment's tasks, under which reports and the gate show them. Default: `name`.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                    solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                    sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                    tagKeys:
                      description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                      items: {maxLength: 512, minLength: 1, type: string}
                      maxItems: 16
                      type: array
                    weight: {description: "This environment's relative share of RL's queries and of `distill.maxTasks`. With 0 it is only evaluated.\nDefault: 1, which is also the weight of all other tasks together.", maximum: 1000000.0, minimum: 0, nullable: true, type: number}
                  required: [name]
                  type: object
                maxItems: 100
                type: array
              evaluate:
                description: The evaluation stage, which measures each checkpoint on the test tasks.
                nullable: true
                properties:
                  checkpoints:
                    description: "The checkpoints that are evaluated, of `base`, `sft` and `rl`. The gate evaluates any other that it needs.\nDefault: all that the recipe makes."
                    items:
                      enum: [base, sft, rl]
                      type: string
                    maxItems: 3
                    type: array
                  concurrency: {description: 'The number of episodes that run at the same time. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                  forcedModes: {description: "Whether every task is also run with each mode forced, so that the report can set the model's own choice against\neach mode and the oracle. With three modes, that makes four times as many episodes. Default: false.", type: boolean}
                  greedy: {description: "Whether each checkpoint is also evaluated at temperature 0, and reported as `base_greedy`, `rl_greedy` and so on.\nThe gate still uses the checkpoint's own sampling. Default: false.", type: boolean}
                  maxTasks: {description: "The most tasks on which each checkpoint is evaluated. They are the same ones every time. Default: all of the\nsplit's.", maximum: 100000000, minimum: 1, nullable: true, type: integer}
                  prices:
                    description: The prices with which the cost of an answer is calculated.
                    properties:
                      inputPerThousand: {description: 'The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results. Default: 0.00028.', minimum: 0, type: number}
                      outputPerThousand: {description: 'The price in dollars of 1,000 tokens that the model generates. Default: 0.00084.', minimum: 0, type: number}
                      toolFees:
                        additionalProperties: {minimum: 0, type: number}
                        description: The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free.
                        type: object
                    type: object
                  split:
                    description: "The held-out tasks on which the checkpoints are evaluated. Use `validation` while you tune a recipe, which must\nthen have no `promote` section, so that the test tasks stay unseen. Default: \"test\"."
                    enum: [test, validation]
                    type: string
                type: object
              model:
                description: The model that training starts from, and its name in the registry.
                nullable: true
                properties:
                  name: {description: "The model's name in the registry, where SFT and RL each add a version. Default: the recipe's name.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  precision:
                    description: "The number format of checkpoints and matrix products. `auto` is bfloat16 where the hardware supports it. The\noptimiser always uses float32. Default: \"float32\"."
                    enum: [float32, bfloat16, auto]
                    type: string
                  pretrained: {description: "Starts from a model on the Hugging Face hub, or from a folder whose path begins with `.`, `/` or `~`. Its weights\nmust be safetensors.", maxLength: 512, minLength: 1, nullable: true, type: string}
                  registered: {description: "Starts from a registered version, given as NAME:VERSION or NAME@ALIAS and resolved when the stage first runs. It\nkeeps its agent settings unless the recipe has an `agent` section.", maxLength: 512, minLength: 1, nullable: true, type: string}
                  scratch:
                    description: Starts from a small Llama with random weights, and a tokenizer learned from the run's training text.
                    nullable: true
                    properties:
                      heads: {description: 'The number of attention heads in each layer. Default: 4.', maximum: 128, minimum: 1, type: integer}
                      layers: {description: 'The number of transformer layers in the model. Default: 3.', maximum: 64, minimum: 1, type: integer}
                      vocabulary: {description: 'The most tokens in the vocabulary of the tokenizer that is learned. Default: 1024.', maximum: 262144, minimum: 300, type: integer}
                      width: {description: 'The hidden size of the model. It must be a multiple of twice `heads`. Default: 128.', maximum: 8192, minimum: 8, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .width, message: must be a multiple of twice heads, rule: 'self.?width.orValue(128) % (2 * self.?heads.orValue(4)) == 0'}
                type: object
                x-kubernetes-validations:
                - {message: 'Set exactly one of pretrained, registered, scratch', rule: '(has(self.pretrained) ? 1 : 0) + (has(self.registered) ? 1 : 0) + (has(self.scratch) ? 1 : 0) == 1'}
                - {fieldPath: .registered, message: A chat model cannot be trained, rule: "!self.?registered.orValue(\"\").startsWith('chat/')"}
              modelBackend:
                description: "The inference engine on which RL and evaluation must sample: `vllm`, or the built-in `embedded`. A run that\ncannot have it is refused before it starts. Default: `AFM_MODEL_BACKEND`."
                enum: [embedded, vllm]
                nullable: true
                type: string
              project: {description: "The project that owns the run's tasks, data sets and models. Default: \"default\".", maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              promote:
                description: The gate, which decides whether the last checkpoint is good enough to be served.
                nullable: true
                properties:
                  alias: {description: 'The registry alias that moves to the candidate if it passes the gate. Default: "production".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  baseline:
                    description: "The checkpoint that the candidate is compared with while no version has the alias: the starting model (`base`) or\nthe result of SFT (`sft`)."
                    enum: [base, sft]
                    nullable: true
                    type: string
                  floor: {description: 'The lowest accuracy, from 0 to 1, that the candidate may have.', maximum: 1, minimum: 0, nullable: true, type: number}
                  floorBySlice:
                    additionalProperties: {maximum: 1, minimum: 0, type: number}
                    description: The lowest accuracy, from 0 to 1, on single slices, by their tag. For those slices it replaces `sliceFloor`.
                    maxProperties: 100
                    type: object
                  margin: {description: 'The loss of accuracy against the incumbent or baseline that the gate tolerates. 0.02 is two percentage points. Default: 0.02.', maximum: 1, minimum: 0, type: number}
                  maxCostOfPass: {description: The most dollars that the candidate may spend per correct answer., exclusiveMinimum: true, minimum: 0, nullable: true, type: number}
                  minFormatRate: {description: The lowest share of the candidate's episodes that must follow the dialect's format., maximum: 1, minimum: 0, nullable: true, type: number}
                  minTasks: {description: 'The fewest scored test tasks on which the gate decides. With fewer, it is inconclusive. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                  sliceFloor: {description: "The lowest accuracy, from 0 to 1, that the candidate may have on any slice, which is the test tasks that share a\ntag.", maximum: 1, minimum: 0, nullable: true, type: number}
                type: object
                x-kubernetes-validations:
                - {message: 'Set baseline or floor: the first version has no incumbent to be compared with', rule: has(self.baseline) || has(self.floor)}
              rl:
                description: The reinforcement learning stage, which trains the model on the rewards of its own rollouts.
                nullable: true
                properties:
                  algorithm:
                    description: "The RL algorithm. It sets the defaults of `groups`, `reward` and `objective`. `apo` also forces modes in some\nrollouts, and needs the `a2fm` or `native` dialect. `opd` is on-policy distillation from `teacher`, with no\nreward. Default: \"apo\"."
                    enum: [apo, grpo, dapo, opd]
                    type: string
                  apo:
                    description: "The settings of APO (Adaptive Policy Optimization), which teaches the model to choose the cheapest mode that\nworks."
                    properties:
                      adaptiveReward: {description: "Whether choosing a costly mode on an easy query is penalised. If false, groups are sampled as before and only\naccuracy and format are rewarded, which shows what the penalty adds. Default: true.", type: boolean}
                      adaptiveRollouts: {description: 'The number of rollouts of each query in which the model chooses its own mode (γ in the paper). Default: 3.', maximum: 64, minimum: 1, type: integer}
                      easyFrom: {description: 'A query counts as easy when at least this share of its forced instant rollouts are correct (τ in the paper). Default: 0.5.', maximum: 1, minimum: 0, type: number}
                      failingModeShare: {description: "The share of queries on which a forced mode is still sampled once it is known to fail on the task or its slice.\nThose count for more, so rewards stay the same in expectation. 1 always samples every mode, as the paper does. Default: 1.0.", maximum: 1, minimum: 0.05, type: number}
                      forcedRollouts: {description: "The number of rollouts of each query that are forced into each of the model's modes (ρ in the paper). Default: 3.", maximum: 64, minimum: 0, type: integer}
                      penaltyExponent: {description: 'The exponent of the penalty for choosing a costly mode on an easy query (α in the paper). Default: 2.0.', exclusiveMinimum: true, minimum: 0, type: number}
                    type: object
                    x-kubernetes-validations:
                    - {message: A group needs at least two rollouts, rule: '3 * self.?forcedRollouts.orValue(3) + self.?adaptiveRollouts.orValue(3) >= 2'}
                  concurrency: {description: 'The number of rollouts that run at the same time. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                  contextParallelSize: {description: "The number of workers that share each micro-batch. Each holds that part of its tokens, so longer examples fit in\nmemory. It must divide `workers` and the model's attention heads, and does not change the gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                  curriculum:
                    description: "Tracks which tasks' groups still teach, and draws those more often. The shares of `mix` hold. `{}` turns it on\nwith its defaults. If unset, all of a tag's tasks come up before any comes again."
                    nullable: true
                    properties:
                      probeRollouts: {description: "The number of a group's rollouts that are sampled first, if its task is unlikely to teach. If their rewards are\nall equal, the rest are not sampled. Only for GRPO and DAPO. Default: every group is sampled whole.", maximum: 255, minimum: 2, nullable: true, type: integer}
                      repeatShare: {description: "The largest share of a tag's queries that repeat a task whose recent groups taught. The others go through the\ntag's tasks in a shuffled order. 0 repeats no task before its turn. Default: 0.3.", maximum: 0.9, minimum: 0, type: number}
                      retryShare: {description: "The lowest chance that a task is drawn when its turn comes, however little it or its slice has taught. 1 passes\nover no task. Default: 0.2.", maximum: 1, minimum: 0.01, type: number}
                    type: object
                  decayShare: {description: 'The share of the steps, at the end, over which the learning rate falls to zero along a cosine. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                  groups:
                    description: How the group of rollouts for each query is sampled.
                    properties:
                      maxResamples: {description: "Above 0, this turns on dynamic sampling: groups whose rewards are all equal are dropped and new queries replace\nthem, up to this many times `queriesPerStep` in one step. Its earlier name, `refills`, still works. Default: 0.", maximum: 100, minimum: 0, type: integer}
                      refills: {description: 'The earlier name of `maxResamples`, which still works.', maximum: 100, minimum: 0, type: integer}
                      size: {description: "The number of rollouts sampled for each query. GRPO and DAPO need at least 2, and OPD's default is 4. APO takes\nits group size from the `apo` section. Default: 8.", maximum: 256, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'maxResamples and refills are two names of one setting, and their values differ. Set only maxResamples', rule: '!has(self.maxResamples) || !has(self.refills) || self.maxResamples == self.refills'}
                  guards:
                    description: Checks that stop the run when training collapses or a service fails.
                    properties:
                      consecutiveSteps: {description: "The number of consecutive steps that must break a guard's limit before the run is stopped. Its earlier name, `patience`, still works. Default: 5.", maximum: 10000, minimum: 1, type: integer}
                      maxSamplerGap: {description: "The run stops if the sampler's log-probabilities differ from the trainer's by more than this on average. One step\nis enough, unless its rollouts are stale. Default: 0.1.", exclusiveMinimum: true, minimum: 0, type: number}
                      maxUnscoredShare: {description: "The run stops with an outage, and registers nothing, if the share of each step's rollouts that are unscored stays\nabove this. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                      minEntropyShare: {description: "The run stops if the policy's entropy stays below this share of its highest value. 0 turns this guard off. Default: 0.05.", maximum: 1, minimum: 0, type: number}
                      minFormatShare: {description: "The run stops if the rate of well-formed rollouts stays below this share of its best value, provided that the\nbest was over 0.1. 0 turns this guard off. Default: 0.25.", maximum: 1, minimum: 0, type: number}
                      minRewardShare: {description: "The run stops if the mean reward stays below this share of its best value, provided that the best was over 0.1. 0\nturns this guard off. Default: 0.25.", maximum: 1, minimum: 0, type: number}
                      patience: {description: 'The earlier name of `consecutiveSteps`, which still works.', maximum: 10000, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'consecutiveSteps and patience are two names of one setting, and their values differ. Set only consecutiveSteps', rule: '!has(self.consecutiveSteps) || !has(self.patience) || self.consecutiveSteps == self.patience'}
                  learningRate: {description: 'The peak learning rate of the AdamW optimiser, which is reached after warm-up. Default: 1e-06.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  lora:
                    description: Trains LoRA adapters in place of the whole model. If unset, every weight is trained.
                    nullable: true
                    properties:
                      alpha: {description: "The LoRA scaling factor: an adapter's output is multiplied by `alpha` / `rank`. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                      rank: {description: 'The rank of each LoRA adapter. A higher rank trains more parameters. Default: 16.', maximum: 512, minimum: 1, type: integer}
                    type: object
                  maxGradientNorm: {description: 'The norm at which the gradient is clipped before each update. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                  maxStaleness: {description: 'The number of steps by which sampling may run ahead of training. 0 is on-policy, which APO requires. Default: 0.', maximum: 16, minimum: 0, type: integer}
                  microBatchTokens: {description: "The most tokens in one forward and backward pass. Lower it to save memory, which does not change the gradient. A\nlonger example gets a pass to itself. Default: 4096.", maximum: 100000000, minimum: 1, type: integer}
                  miniBatches: {description: 'The number of optimiser updates in one step, each on whole groups. It must be 1 for APO. Default: 1.', maximum: 65536, minimum: 1, type: integer}
                  mix:
                    additionalProperties: {minimum: 0, type: number}
                    description: "The relative weights with which queries are drawn, by task tag, such as `{fact: 3, math: 1}`. Default: the\nweights of the task files and environments, or else every training task is equally likely."
                    type: object
                  objective:
                    description: The clipping, averaging and KL term of the policy loss.
                    properties:
                      clipHigh: {description: "The upper PPO clip range: the ratio of a token's new probability to its old one is clipped at 1 plus this. Default: 0.2.", exclusiveMinimum: true, minimum: 0, type: number}
                      clipLow: {description: "The lower PPO clip range: the ratio of a token's new probability to its old one is clipped at 1 minus this. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                      dualClip: {description: "The upper bound on the probability ratio of a token whose advantage is negative (dual-clip PPO). If unset, there\nis none.", exclusiveMinimum: true, minimum: 1, nullable: true, type: number}
                      klWeight: {description: "The weight in the loss of the KL divergence from the model that RL started with. Above 0, each step takes one\nmore forward pass, through that model. Default: 0.0.", minimum: 0, type: number}
                      maxImportanceWeight: {description: "The cap on the importance weight that corrects for a difference between the sampler's log-probabilities and the\ntrainer's. Default: 2.0.", minimum: 1, type: number}
                      mean:
                        description: "How the loss is averaged. With `sequence` every rollout has the same weight, and with `token` every token does,\nso that long rollouts count for more. Default: \"sequence\"."
                        enum: [sequence, token]
                        type: string
                    type: object
                  queriesPerStep: {description: 'The number of queries (training tasks) in one step. A group of rollouts is sampled for each. Default: 16.', maximum: 65536, minimum: 1, type: integer}
                  restarts: {description: 'How many times the training processes are restarted after one of them is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                  reward:
                    description: How the verifier's score is combined with format and length terms into the reward.
                    properties:
                      badFormatReward: {description: "If set, an episode that breaks the dialect's format gets exactly this reward, whatever it answered.", maximum: 1, minimum: -100, nullable: true, type: number}
                      formatWeight: {description: "The share of the reward that is given for following the dialect's format. The rest is for the answer. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                      overlongShare: {description: "The share of `agent.limits.outputTokens` in which long episodes are penalised. With 0.25 and a limit of 1,000,\nthe penalty grows from 0 at 750 tokens to 1 at 1,000. 0 turns the penalty off. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                      repetitionPenalty: {description: "The amount subtracted from the reward of an episode that makes the same tool call twice. Calls of an\nenvironment's tools do not count. Default: 0.0.", maximum: 100, minimum: 0, type: number}
                      requireFormat: {description: "If true, an episode that breaks the dialect's format earns nothing for its answer, even a correct one. Default: false.", type: boolean}
                    type: object
                  rolloutWorkers: {description: "The number of Ray actors that run the rollouts. With 0, the trainer's own process runs them. Default: 0.", maximum: 1024, minimum: 0, type: integer}
                  saveEvery: {description: 'The number of steps between saves of the training state. An interrupted run resumes from the last save. Default: 20.', maximum: 100000000, minimum: 1, type: integer}
                  selection:
                    description: "Has the starting model attempt the training tasks first, and trains only on those that it sometimes solves and\nsometimes fails. If unset, every training task is used."
                    nullable: true
                    properties:
                      maxPassRate: {description: "A task is chosen only if the starting model's pass rate on it, from 0 to 1, is at most this. Default: 0.9.", maximum: 1, minimum: 0, type: number}
                      minPassRate: {description: "A task is chosen only if the starting model's pass rate on it, from 0 to 1, is at least this. Default: 0.1.", maximum: 1, minimum: 0, type: number}
                      tasks: {description: "The number of training tasks to choose. The first pass ends when it has found them. Default: every task whose\npass rate is in range.", maximum: 100000000, minimum: 1, nullable: true, type: integer}
                      tries: {description: "The number of rollouts that are sampled for each task, at RL's temperature, to measure its pass rate. Default: 8.", maximum: 64, minimum: 2, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .minPassRate, message: is over maxPassRate, rule: 'self.?minPassRate.orValue(0.1) <= self.?maxPassRate.orValue(0.9)'}
                  steps: {description: "The number of RL steps. Each samples rollouts, scores them, trains on them and sends the new weights to the\nsampler. Default: 100.", maximum: 100000000, minimum: 1, type: integer}
                  teacher:
                    description: "A model with the student's tokenizer, which judges each token that the student samples. With `opd` that is the\nwhole signal, and with `grpo` or `dapo` it is added to the reward's."
                    nullable: true
                    properties:
                      pretrained: {description: "A teacher on the Hugging Face hub, or in a folder whose path begins with `.`, `/` or `~`. It runs in\n`model.precision`.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      registered: {description: 'A teacher in the registry, given as NAME:VERSION or NAME@ALIAS and resolved when the stage first runs.', maxLength: 512, minLength: 1, nullable: true, type: string}
                      weight: {description: "The weight in the loss of the KL divergence from the teacher. In GRPO and DAPO it sets the teacher's pull against\nthe reward's, whose advantages have a standard deviation of 1. Default: 1.0.", exclusiveMinimum: true, maximum: 1000, minimum: 0, type: number}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set exactly one of pretrained, registered', rule: has(self.pretrained) != has(self.registered)}
                    - {fieldPath: .registered, message: A chat model gives no log-probs of the student's tokens. Use it in spec.distill, rule: "!self.?registered.orValue(\"\").startsWith('chat/')"}
                  temperature: {description: "The sampling temperature of rollouts. They use no top-p and no penalties, and their context is never\nshortened. Default: 1.0.", maximum: 2, minimum: 0.01, type: number}
                  validateEvery: {description: "The number of steps between validations. The rollouts of these steps are stored, and their checkpoints are\nkept for as long as they could be chosen. Default: 20.", maximum: 100000000, minimum: 1, type: integer}
                  validationTasks: {description: 'The most tasks of the validation split that each validation uses. Default: 500.', maximum: 100000000, minimum: 1, type: integer}
                  validationTolerance: {description: "The stage keeps the checkpoint with the cheapest answers among those whose validation accuracy is within this of\nthe best. 0.01 is one percentage point. Default: 0.01.", maximum: 1, minimum: 0, type: number}
                  warmupShare: {description: 'The share of the steps, at the start, over which the learning rate rises linearly to its peak. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                  weightDecay: {description: "AdamW's weight decay. It applies to weight matrices only, not to biases or norms. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                  workers: {description: "The number of training processes (ranks), one per GPU, that share the model and each batch. It does not change\nthe gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                type: object
                x-kubernetes-validations:
                - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
                - {fieldPath: .maxStaleness, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?maxStaleness.orValue(0) == 0"}
                - {fieldPath: .miniBatches, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?miniBatches.orValue(1) == 1"}
                - {fieldPath: .groups.size, message: APO's groups are sized in apo, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?groups.?size.orValue(8) == 8"}
                - {fieldPath: .apo, message: 'is set, and the algorithm is another', rule: "!(self.?algorithm.orValue(\"apo\") != 'apo') || self.?apo.?forcedRollouts.orValue(3) == 3 && self.?apo.?adaptiveRollouts.orValue(3) == 3 && self.?apo.?penaltyExponent.orValue(2.0) == 2.0 && self.?apo.?easyFrom.orValue(0.5) == 0.5 && self.?apo.?adaptiveReward.orValue(true) == true && self.?apo.?failingModeShare.orValue(1.0) == 1.0"}
                - {fieldPath: .miniBatches, message: is over queriesPerStep, rule: 'self.?miniBatches.orValue(1) <= self.?queriesPerStep.orValue(16)'}
                - {fieldPath: .curriculum.probeRollouts, message: APO's groups are sampled whole, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?curriculum.?probeRollouts.orValue(0) == 0"}
                - {fieldPath: .curriculum.probeRollouts, message: must be below groups.size, rule: 'self.?curriculum.?probeRollouts.orValue(0) < self.?groups.?size.orValue(8)'}
                - {fieldPath: .apo.failingModeShare, message: 'cannot be below 1 with objective.klWeight or a mean over tokens, which need every rollout', rule: "self.?apo.?failingModeShare.orValue(1.0) == 1.0 || (self.?objective.?klWeight.orValue(0.0) == 0.0 && self.?objective.?mean.orValue(\"sequence\") == 'sequence')"}
                - {fieldPath: .apo.failingModeShare, message: 'cannot be below 1 with apo.forcedRollouts of 0, since no mode is then forced', rule: 'self.?apo.?failingModeShare.orValue(1.0) == 1.0 || self.?apo.?forcedRollouts.orValue(3) > 0'}
                - {fieldPath: .groups.size, message: 'A group needs at least two rollouts, whose rewards are compared', rule: "!(self.?algorithm.orValue(\"apo\") != 'opd') || self.?groups.?size.orValue(8) >= 2"}
                - {fieldPath: .algorithm, message: 'OPD learns from a teacher, so set teacher', rule: "self.?algorithm.orValue(\"apo\") != 'opd' || has(self.teacher)"}
                - {fieldPath: .algorithm, message: 'OPD has no reward, so it takes no reward, selection, groups.maxResamples or validationTolerance. To add a reward, use grpo or dapo with the teacher', rule: "self.?algorithm.orValue(\"apo\") != 'opd' || !has(self.selection) && self.?groups.?refills.orValue(0) == 0 && self.?groups.?maxResamples.orValue(0) == 0 && self.?validationTolerance.orValue(0.01) == 0.01 && self.?reward.?requireFormat.orValue(false) == false && self.?reward.?formatWeight.orValue(0.0) == 0.0 && !has(self.?reward.badFormatReward) && self.?reward.?repetitionPenalty.orValue(0.0) == 0.0 && self.?reward.?overlongShare.orValue(0.0) == 0.0"}
                - {fieldPath: .teacher, message: 'APO, the default, takes no teacher. Use opd for the teacher alone, or grpo or dapo with a reward', rule: "self.?algorithm.orValue(\"apo\") != 'apo' || !has(self.teacher)"}
                - {fieldPath: .temperature, message: 'With a teacher, temperature must be 1: the student is matched to the teacher at the temperature of its rollouts, so it would learn to undo any other', rule: '!has(self.teacher) || self.?temperature.orValue(1.0) == 1.0'}
                - {fieldPath: .curriculum, message: 'With a teacher every group teaches, so there is nothing for curriculum to choose by', rule: '!has(self.teacher) || !has(self.curriculum)'}
              seed: {description: 'The seed of every random draw in the run. It does not change how a task file is split. Default: 0.', minimum: 0, type: integer}
              sft:
                description: The supervised fine-tuning stage, which trains the model on the distilled data set.
                nullable: true
                properties:
                  batchSize: {description: 'The number of examples in one optimiser step, over all workers. Default: 32.', maximum: 100000000, minimum: 1, type: integer}
                  contextParallelSize: {description: "The number of workers that share each micro-batch. Each holds that part of its tokens, so longer examples fit in\nmemory. It must divide `workers` and the model's attention heads, and does not change the gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                  decayShare: {description: 'The share of the steps, at the end, over which the learning rate falls to zero along a cosine. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                  epochs: {description: 'The number of passes over the data set. Examples that are longer than the context are dropped and counted. Default: 3.', exclusiveMinimum: true, maximum: 1000, minimum: 0, type: number}
                  learningRate: {description: 'The peak learning rate of the AdamW optimiser, which is reached after warm-up. Default: 1e-05.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  lora:
                    description: Trains LoRA adapters in place of the whole model. If unset, every weight is trained.
                    nullable: true
                    properties:
                      alpha: {description: "The LoRA scaling factor: an adapter's output is multiplied by `alpha` / `rank`. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                      rank: {description: 'The rank of each LoRA adapter. A higher rank trains more parameters. Default: 16.', maximum: 512, minimum: 1, type: integer}
                    type: object
                  maxGradientNorm: {description: 'The norm at which the gradient is clipped before each update. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                  microBatchTokens: {description: "The most tokens in one forward and backward pass. Lower it to save memory, which does not change the gradient. A\nlonger example gets a pass to itself. Default: 4096.", maximum: 100000000, minimum: 1, type: integer}
                  restarts: {description: 'How many times the training processes are restarted after one of them is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                  saveEvery: {description: 'The number of steps between saves of the training state. An interrupted run resumes from the last save. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                  validateEvery: {description: 'The number of steps between measurements of the validation loss. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                  validationShare: {description: "The share of the data set's questions, up to 500, that is held out. The checkpoint with the lowest loss on them\nis kept, or the last one if there are none. Default: 0.02.", maximum: 0.5, minimum: 0, type: number}
                  warmupShare: {description: 'The share of the steps, at the start, over which the learning rate rises linearly to its peak. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                  weightDecay: {description: "AdamW's weight decay. It applies to weight matrices only, not to biases or norms. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                  workers: {description: "The number of training processes (ranks), one per GPU, that share the model and each batch. It does not change\nthe gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                type: object
                x-kubernetes-validations:
                - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
              tasks:
                description: "The questions or conversations that the run trains and tests on. A recipe that only imports logs and fine-tunes\non them may leave this out."
                properties:
                  answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                  contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                  corpus: {description: "The path of the documents that the search tool searches. Default: the generator's, or a SQuAD file's paragraphs,\nor else the corpus that `afm index` built.", nullable: true, type: string}
                  encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                  file: {description: "The path of a task file, which holds questions or conversations with their correct answers. With `include`, the\npath of a folder of such files.", nullable: true, type: string}
                  files:
                    description: A list of task files to use in place of `file`, each with its own tag, weight, verifier and column names.
                    items:
                      properties:
                        answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                        contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                        encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                        file: {description: 'The path of a task file, relative to `tasks.folder`. With `include`, the path of a folder of such files.', type: string}
                        include:
                          description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                          items: {maxLength: 512, minLength: 1, type: string}
                          maxItems: 100
                          type: array
                        maxCharacters: {description: "Leaves out this file's tasks whose messages and tool definitions have more characters than this. Default:\n`tasks.maxCharacters`.", maximum: 100000000, minimum: 1, nullable: true, type: integer}
                        maxTasks: {description: "Uses only this many of the file's tasks, which are taken from its splits in proportion. No task changes its split\nwhen this changes. Default: all of them.", maximum: 2000000, minimum: 1, nullable: true, type: integer}
                        preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                        questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                        sheets:
                          description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                          items: {maxLength: 512, minLength: 1, type: string}
                          maxItems: 100
                          type: array
                        solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                        sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                        tag: {description: "The tag that this file's tasks get, under which reports and the gate show them as a slice. The model never sees\nit. Default: the file's name up to its first dot.", maxLength: 512, nullable: true, type: string}
                        tagKeys:
                          description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                          items: {maxLength: 512, minLength: 1, type: string}
                          maxItems: 16
                          type: array
                        testShare: {description: "The share of this file's tasks that is held out for the evaluation and the gate. Default: `tasks.testShare`.", maximum: 1, minimum: 0, nullable: true, type: number}
                        validationShare: {description: "The share of this file's tasks that is held out to choose RL's checkpoint. Default: `tasks.validationShare`.", maximum: 1, minimum: 0, nullable: true, type: number}
                        verifier: {description: "The name of the verifier that checks this file's tasks, unless a row names its own. Default: the preset's, or\nelse `tasks.verifier`, or else the one that the file's layout calls for.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                        weight: {description: "This file's relative share of RL's queries and of `distill.maxTasks`, whatever its size. With 0 it is only\nevaluated. Default: 1.", maximum: 1000000.0, minimum: 0, nullable: true, type: number}
                      required: [file]
                      type: object
                      x-kubernetes-validations:
                      - {message: validationShare and testShare add up to more than 1, rule: 'self.?validationShare.orValue(0.0) + self.?testShare.orValue(0.0) <= 1.0'}
                    maxItems: 100
                    type: array
                  folder: {description: "The path of the folder that holds `files`. Default: the recipe's folder.", nullable: true, type: string}
                  generator: {description: "The name of a task generator, such as `rehearsal`, to use in place of a file. It makes its own splits and\ncorpus.", maxLength: 512, nullable: true, type: string}
                  include:
                    description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                    items: {maxLength: 512, minLength: 1, type: string}
                    maxItems: 100
                    type: array
                  index:
                    description: How the corpus is indexed for search.
                    properties:
                      dense: {description: 'Whether the documents are also embedded, so that searches combine keyword and vector retrieval. Default: false.', type: boolean}
                      stemmer:
                        description: 'The language whose word endings are ignored when searching the corpus. `none` turns stemming off. Default: "english".'
                        enum: [none, arabic, danish, dutch, english, finnish, french, german, greek, hungarian, italian, norwegian, portuguese, romanian, russian, spanish, swedish, tamil, turkish]
                        type: string
                    type: object
                  maxCharacters: {description: 'Leaves out the tasks whose messages and tool definitions have more characters than this. Default: no limit.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                  options: {description: Options that are passed to the task generator. Each generator defines its own., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                  preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                  production:
                    description: Makes tasks from served requests that have feedback, alone or in addition to a file's or a generator's.
                    nullable: true
                    properties:
                      approved: {description: 'Whether an answer that a user rated as good counts as the correct answer to its question. Default: true.', type: boolean}
                      maxRequests: {description: 'The most requests with feedback that are read, starting from the newest. Default: 100000.', maximum: 2000000, minimum: 1, type: integer}
                      model: {description: "Uses only the requests that this model answered, by its name in the registry or as `chat/NAME`. Default: those of\nevery model.", maxLength: 512, nullable: true, type: string}
                    type: object
                  questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                  sheets:
                    description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                    items: {maxLength: 512, minLength: 1, type: string}
                    maxItems: 100
                    type: array
                  solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                  sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                  tagKeys:
                    description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                    items: {maxLength: 512, minLength: 1, type: string}
                    maxItems: 16
                    type: array
                  testShare: {description: "The share of a file's tasks that is held out for the evaluation and the gate. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                  validationShare: {description: "The share of a file's tasks that is held out to choose RL's checkpoint. Tasks of one source group stay in the\nsame split. Default: 0.1.", maximum: 1, minimum: 0, type: number}
                  verifier: {description: "The name of the verifier that checks the tasks that name none. Default: the preset's, `choice` for\nmultiple-choice rows, `calls` for expected tool calls, or else `exact`.\nIt must be set if the file's layout calls for another.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                type: object
                x-kubernetes-validations:
                - {message: 'Set one of file, generator and production, or production and one of the others', rule: '!has(self.file) || !has(self.generator)'}
                - {message: 'files takes the place of file and generator. Setting a field to null removes it, also with --set', rule: '!has(self.files) || self.files.size() == 0 || !has(self.file) && !has(self.generator)'}
                - {message: 'folder says where files are, and none is listed', rule: '!has(self.folder) || has(self.files) && self.files.size() > 0'}
                - {message: validationShare and testShare add up to more than 1, rule: 'self.?validationShare.orValue(0.1) + self.?testShare.orValue(0.2) <= 1.0'}
                - {fieldPath: .options, message: are a generator's, rule: has(self.generator) || !has(self.options) || size(dyn(self.options)) == 0}
              upstream:
                description: The run's budget for external calls, and whether their replies are recorded or replayed.
                properties:
                  maxCalls: {description: "The most external calls that the run may make, over all of its stages and restarts. If unset, the recipe sets no\nlimit.", maximum: 1000000000000, minimum: 0, nullable: true, type: integer}
                  maxDollars: {description: "The most dollars that the run may spend on external calls, over all of its stages and restarts. If unset, the\nrecipe sets no limit.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                  record: {description: 'The name of a recording in which the reply to each external call is saved, so that it can be replayed later.', maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  replay: {description: The name of a recording that answers all external calls. No provider is called., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                type: object
                x-kubernetes-validations:
                - {message: 'Set record or replay, not both', rule: '!has(self.record) || !has(self.replay)'}
            type: object
            x-kubernetes-validations:
            - {fieldPath: .tasks, message: 'Set file, generator or production, or files, or spec.environments. Only a recipe that just imports logs and fine-tunes needs no tasks', rule: 'has(self.tasks) && (has(self.tasks.file) || has(self.tasks.generator) || has(self.tasks.production)) || has(self.?tasks.files) && self.tasks.files.size() > 0 || has(self.environments) && self.environments.size() > 0 || has(self.distill) && !has(self.distill.team) && !has(self.distill.teacher) && !has(self.rl) && !has(self.evaluate)'}
            - {fieldPath: .sft, message: needs spec.model, rule: '!has(self.sft) || has(self.model)'}
            - {fieldPath: .sft, message: needs spec.distill, rule: '!has(self.sft) || has(self.distill)'}
            - {fieldPath: .rl, message: needs spec.model, rule: '!has(self.rl) || has(self.model)'}
            - {fieldPath: .evaluate, message: needs spec.model, rule: '!has(self.evaluate) || has(self.model)'}
            - {fieldPath: .promote, message: needs spec.evaluate, rule: '!has(self.promote) || has(self.evaluate)'}
            - {fieldPath: .rl.algorithm, message: 'APO trains the choice of a mode, and only the a2fm and native dialects have one. Use grpo or dapo', rule: "!has(self.rl) || self.?rl.?algorithm.orValue(\"apo\") != 'apo' || self.?agent.?dialect.orValue(\"a2fm\") in ['a2fm', 'native']"}
            - {fieldPath: .rl.algorithm, message: "APO, the default, forces the model's mode, which inside a program is the program's to decide. Use grpo or dapo", rule: "!has(self.rl) || self.?rl.?algorithm.orValue(\"apo\") != 'apo' || !has(self.?agent.program)"}
            - {fieldPath: .tasks.corpus, message: 'is never searched, because spec.agent.tools.corpus is web', rule: "!has(self.?tasks.corpus) || self.?agent.?tools.?corpus.orValue(\"\") != 'web'"}
            - {fieldPath: .promote.baseline, message: is no stage before the candidate, rule: "!has(self.promote) || !has(self.promote.baseline) || (self.promote.baseline == 'sft' ? has(self.sft) && has(self.rl) : has(self.sft) || has(self.rl))"}
            - {fieldPath: .evaluate.forcedModes, message: 'Modes can be forced only in the a2fm and native dialects, and not inside a program', rule: "!self.?evaluate.?forcedModes.orValue(false) || !has(self.?agent.program) && self.?agent.?dialect.orValue(\"a2fm\") in ['a2fm', 'native']"}
            - {fieldPath: .evaluate.split, message: 'The gate would use the test tasks all the same. To leave them unseen, set promote to null', rule: "!has(self.promote) || self.?evaluate.?split.orValue(\"test\") == 'test'"}
            - {fieldPath: .evaluate.checkpoints, message: 'names sft, and the recipe has no such stage', rule: "has(self.sft) || !has(self.?evaluate.checkpoints) || !('sft' in self.evaluate.checkpoints)"}
            - {fieldPath: .evaluate.checkpoints, message: 'names rl, and the recipe has no such stage', rule: "has(self.rl) || !has(self.?evaluate.checkpoints) || !('rl' in self.evaluate.checkpoints)"}
          status:
            properties:
              accuracy:
                additionalProperties: {type: number}
                description: The accuracy on the test tasks, from 0 to 1, of each checkpoint that was evaluated.
                type: object
              agentModel: {description: The name of the AgentModel that serves this pipeline's model., nullable: true, type: string}
              candidate: {description: 'The version that the round proposes for release, as NAME:VERSION.', nullable: true, type: string}
              conditions:
                description: The standard Kubernetes conditions, which `kubectl wait` can wait for.
                items:
                  properties:
                    lastTransitionTime: {description: The time at which this condition's status last changed., format: date-time, type: string}
                    message: {description: 'The cause of the current status, in words for people.', type: string}
                    observedGeneration: {description: 'The `metadata.generation` of the resource when this condition was set. Default: 0.', type: integer}
                    reason: {description: 'The cause of the current status, as one CamelCase word for programs to match.', type: string}
                    status:
                      description: Whether the condition holds, as `True` or `False`.
                      enum: ['True', 'False']
                      type: string
                    type: {description: 'The name of the condition, such as `Ready` or `Failed`.', type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              decision:
                description: The decision of the round's Promotion on the candidate.
                enum: [pass, fail, inconclusive]
                nullable: true
                type: string
              ended: {description: The time at which the round ended., format: date-time, nullable: true, type: string}
              nextRound: {description: The time at which the schedule starts the next round., format: date-time, nullable: true, type: string}
              observedGeneration: {description: 'The `metadata.generation` of the spec that this status describes. Default: 0.', type: integer}
              pending:
                description: The stages that the round still has to run, in order. `prepare` finds out which stages can be reused.
                items: {type: string}
                type: array
              phase: {description: 'The state of the resource in one word, as `kubectl get` shows it.', type: string}
              promotion: {description: The name of the Promotion that the round created for its candidate., nullable: true, type: string}
              revision: {description: A digest of the spec that the round was started for., type: string}
              round: {description: 'The number of the latest round, which is one pass through the stages. The other fields describe that round. Default: 0.', type: integer}
              stages:
                additionalProperties: {type: string}
                description: A one-line summary of each finished stage's result, by the stage's name.
                type: object
              started: {description: The time at which the round started., format: date-time, nullable: true, type: string}
            type: object
        required: [spec]
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations: {helm.sh/resource-policy: keep}
  name: trainingjobs.afm.dev
spec:
  group: afm.dev
  names:
    categories: [afm]
    kind: TrainingJob
    plural: trainingjobs
    shortNames: [tj]
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - {jsonPath: .status.phase, name: Phase, priority: 0, type: string}
    - {jsonPath: .spec.stage, name: Stage, priority: 0, type: string}
    - {jsonPath: .status.gpus, name: GPUs, priority: 0, type: integer}
    - {jsonPath: .spec.priority, name: Priority, priority: 0, type: integer}
    - {jsonPath: '.status.conditions[?(@.type=="Admitted")].reason', name: Admission, priority: 0, type: string}
    - {jsonPath: .status.step, name: Step, priority: 0, type: integer}
    - {jsonPath: .status.totalSteps, name: Of, priority: 0, type: integer}
    - {jsonPath: .status.attempt, name: Attempt, priority: 0, type: integer}
    - {jsonPath: .status.ranks, name: Ranks, priority: 1, type: integer}
    - {jsonPath: .status.runningSamplerPods, name: Samplers, priority: 1, type: integer}
    - {jsonPath: .status.headline, name: Result, priority: 1, type: string}
    - {jsonPath: .metadata.creationTimestamp, name: Age, priority: 0, type: date}
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: One training stage of a recipe, run on the cluster's GPUs or CPUs.
        properties:
          metadata:
            properties:
              name: {maxLength: 63, type: string}
            type: object
          spec:
            description: One training stage of a recipe, run on the cluster's GPUs or CPUs.
            properties:
              annotations:
                additionalProperties: {maxLength: 8192, type: string}
                description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                maxProperties: 20
                type: object
              env:
                additionalProperties: {maxLength: 32768, type: string}
                description: Environment variables for the pods. Put secret values in `secrets` instead.
                maxProperties: 100
                type: object
              gpusPerNode: {description: "The number of GPUs in each pod. Each runs one training rank, unless a sampler takes it. With 0, each pod runs one\nrank on its CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
              hostNetwork: {description: "Whether the pods use their nodes' own network, which the chart must allow. Each then needs a node to itself, and\nno NetworkPolicy guards it. Default: false.", type: boolean}
              nodeSelector:
                additionalProperties: {maxLength: 512, type: string}
                description: The labels that a node must have for the pods to run on it.
                maxProperties: 50
                type: object
              nodes: {description: 'The number of training pods. Several pods form one Ray cluster. Default: 1.', maximum: 1024, minimum: 1, type: integer}
              priority: {description: "The job's priority in the operator's queue. Jobs with a higher number start first. Default: 0.", maximum: 1000000, minimum: -1000000, type: integer}
              priorityClassName: {description: 'The name of a Kubernetes PriorityClass for the pods, which its scheduler uses for preemption.', maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
              queue: {description: "The name of a Kueue LocalQueue. If it is set, Kueue admits the job in place of the operator's own queue.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
              queuePriorityClass: {description: The name of a Kueue WorkloadPriorityClass for the job. It needs `queue`., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
              rdma:
                description: "Makes NCCL use RDMA between the pods, and fail if it cannot. Ask for the adapters in `resources.limits`. If\nunset, NCCL may fall back to TCP."
                nullable: true
                properties:
                  lockMemory: {description: "Whether the pods get the capability IPC_LOCK, which the chart must allow. RDMA needs it on nodes that limit the\nlocked memory of containers. Default: false.", type: boolean}
                  ncclNet: {description: "The only network that NCCL may use between pods, as its variable NCCL_NET names it: `IB` for InfiniBand and RoCE,\nor the name of a plugin in the image. Default: \"IB\".", maxLength: 64, pattern: '^[A-Za-z][A-Za-z0-9 _-]*$', type: string}
                type: object
                x-kubernetes-validations:
                - {fieldPath: .ncclNet, message: 'Socket is TCP: leave out rdma to use it', rule: "!has(self.ncclNet) || !self.ncclNet.matches('(?i)^socket$')"}
              recipe:
                description: The `spec` of a recipe. The stage's `workers` field is replaced by the number of ranks that this job has.
                properties:
                  agent:
                    description: The agent settings (prompt, sampling, limits and tools) that the run's checkpoints carry.
                    properties:
                      dialect:
                        description: "The text format in which the model plans, calls tools and answers. `native` is the model's own chat\ntemplate, and the others are written in tags. It also sets the defaults of `sampling`, `limits` and `tools`. Default: \"a2fm\"."
                        enum: [a2fm, web, mhqa, code, native]
                        type: string
                      instructions: {description: "The instructions that come before each question in the prompt, or in `native`, at the start of the system\nmessage. Default: a tag dialect's own, which describe the offered tools, and none in `native`.", maxLength: 1000000, nullable: true, type: string}
                      instructionsFile: {description: 'The path of a text file that holds the instructions. Set this or `instructions`, not both.', nullable: true, type: string}
                      limits:
                        description: The limits at which an episode is stopped.
                        properties:
                          contextLength: {description: "The most tokens that an episode's context may hold, counting the prompt, the model's text and tool results. Default: 8192.", maximum: 1048576, minimum: 16, type: integer}
                          errors: {description: "The limit on turns in one episode in which none of the model's tool calls could be run. Default: 10.", maximum: 1000, minimum: 1, type: integer}
                          outputTokens: {description: 'The most tokens that the model may generate in one episode, over all of its turns. Default: 8192.', maximum: 1048576, minimum: 1, type: integer}
                          seconds: {description: "The seconds that the model's code may run in one episode, in all. A service that does not answer for this long\ncounts as an outage. Default: 1200.", exclusiveMinimum: true, maximum: 3000, minimum: 0, type: number}
                          steps: {description: 'The most turns that the model may take in one episode. Default: 60.', maximum: 1000, minimum: 1, type: integer}
                          turnTokens: {description: "The most tokens that the model may generate in one turn. If unset, only the episode's limits apply.", maximum: 1048576, minimum: 1, nullable: true, type: integer}
                        type: object
                      program:
                        description: "Your own agent, inside which the model is distilled, trained, evaluated and gated. With it, `dialect` defaults to\n`native`. Default: the platform's agent loop."
                        nullable: true
                        properties:
                          command: {description: "The command that is started for each episode: a line for the shell, or a list of a program and its arguments.\nSet this or `url`.", nullable: true, x-kubernetes-preserve-unknown-fields: true}
                          env:
                            additionalProperties: {maxLength: 30000, pattern: '^[^\x00]*$', type: string}
                            description: Environment variables for the command. They are stored with the recipe, so put keys in `passEnv` or `secrets`.
                            maxProperties: 100
                            type: object
                          files:
                            description: "The paths of files or folders that hold the agent's code. When they change, the stages that use the agent run\nagain. A script that the command names counts without being listed."
                            items: {type: string}
                            maxItems: 100
                            type: array
                          folder: {description: "The folder in which the command starts on this machine. Default: the recipe's folder.", nullable: true, type: string}
                          image: {description: 'The container image from which the command runs on a cluster, in a new pod for each episode. It needs bash.', maxLength: 512, nullable: true, pattern: ^\S+$, type: string}
                          limits:
                            description: The limits of time, calls and tokens at which the program is stopped, and its episode is wrong.
                            properties:
                              calls: {description: 'The most calls to the model that the program may make for one task, including those of its sub-agents. Default: 100.', maximum: 1000, minimum: 1, type: integer}
                              outputTokens: {description: "The most tokens that the model may generate for one task, over all of the program's calls. Default: the model's\nown `limits.outputTokens`.", maximum: 1000000, minimum: 1, nullable: true, type: integer}
                              seconds: {description: 'The seconds that the program may take for one task. Time that it spends waiting for the model does not count. Default: 600.', exclusiveMinimum: true, maximum: 86400, minimum: 0, type: number}
                            type: object
                          passEnv:
                            description: "The names of environment variables that the command inherits, such as the key of one of its tools. It otherwise\ninherits only the likes of `PATH` and `HOME`. A pod inherits none."
                            items: {maxLength: 200, pattern: '^[A-Za-z_][A-Za-z0-9_]*$', type: string}
                            maxItems: 100
                            type: array
                          secrets:
                            description: "The names of Secrets whose keys become the command's environment variables on a cluster. The chart's value\n`programs.secrets` must list each for the project."
                            items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            maxItems: 20
                            type: array
                          url: {description: 'The URL of an agent that is already running, to which each episode is posted. Set this or `command`.', maxLength: 2000, nullable: true, pattern: '^https?://[^\s/?#]+\S*$', type: string}
                        type: object
                        x-kubernetes-validations:
                        - {message: 'env, passEnv, image and secrets are for a command, and an agent at a URL has its own', rule: '!has(self.url) || !has(self.env) && !has(self.passEnv) && !has(self.image) && !has(self.secrets)'}
                        - {message: 'secrets are given to a pod, which needs an image', rule: has(self.image) || !has(self.secrets) || self.secrets.size() == 0}
                      rationales:
                        description: "The sentence with which a reply starts before it names its mode, for each mode of the `a2fm` dialect. In\n`native`, the words with which a forced instant answer or forced thinking starts. Default: the dialect's own."
                        properties:
                          agentic: {maxLength: 512, type: string}
                          instant: {maxLength: 512, type: string}
                          reasoning: {maxLength: 512, type: string}
                        type: object
                      sampling:
                        description: How the model's tokens are sampled when it is evaluated and served.
                        properties:
                          frequencyPenalty: {description: "The amount subtracted from a token's logit for each time that the model has already generated it in this turn. Default: 0.0.", maximum: 2, minimum: -2, type: number}
                          presencePenalty: {description: 'The amount subtracted from the logit of any token that the model has already generated in this turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                          temperature: {description: 'The sampling temperature. Higher values give more varied text, and 0 always picks the likeliest token. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                          topP: {description: "Each token is drawn only from the likeliest tokens whose probabilities add up to this value. 1 allows every\ntoken. Default: 1.0.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                        type: object
                      tools:
                        description: The tools that the model may call, and how much of their results it is shown.
                        properties:
                          builtIn:
                            description: "Which of `remember`, `recall` and `summarise_context` mean the built-in tool even if one of your own tools has\nthe same name. Default: your own tool takes its place."
                            items:
                              enum: [remember, recall, summarise_context]
                              type: string
                            maxItems: 3
                            type: array
                          corpus: {description: "What the search tool searches: the name of an indexed corpus, an artifact's id, or `web`. Default: \"default\".", maxLength: 64, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                          offered:
                            description: "The names of the tools that the model may call, both built-in ones and your own. The built-in `remember`,\n`recall` and `summarise_context` are offered only if they are listed here."
                            items: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_.-]*$', type: string}
                            maxItems: 64
                            type: array
                          pageCharacters: {description: "The most characters that the model is shown of a crawled page, of recalled notes, or of the result of one of\nyour own tools. Default: 4000.", maximum: 200000, minimum: 1, type: integer}
                          searchResults: {description: 'The number of results that one search shows to the model. Default: 5.', maximum: 100, minimum: 1, type: integer}
                          snippetCharacters: {description: "The most characters that the model is shown of each search result's snippet. Default: 400.", maximum: 20000, minimum: 1, type: integer}
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set instructions or instructionsFile, not both', rule: '!has(self.instructions) || !has(self.instructionsFile)'}
                  distill:
                    description: The distillation stage, in which a teacher solves the training tasks to make a data set.
                    nullable: true
                    properties:
                      concurrency: {description: 'The number of tasks that the teacher works on at the same time. Default: 32.', maximum: 4096, minimum: 1, type: integer}
                      filters:
                        description: The quality filters that teacher runs must pass to enter the data set, for each mode.
                        properties:
                          agentic:
                            description: The quality filters for teacher runs in agentic mode.
                            properties:
                              correctedRepeats: {description: 'The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data. Default: 2.', maximum: 100, minimum: 1, type: integer}
                              lowCheck: {description: "The team scores its own answer before giving it. A teacher run whose first score was at most this, and which\nstill ended correct, counts as self-corrected. Default: 2.", maximum: 3, minimum: 1, type: integer}
                              maxRepeatedCalls: {description: 'A teacher run is dropped if more of its calls of built-in tools than this repeat an earlier call. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                              maxWords: {description: "A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not\ncounted.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minInteractions: {description: "A teacher run is dropped if fewer tool calls than this ran in it. Default: 5, but 1 for a scripted teacher,\nand 0 for a program or the `native` dialect.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minScore: {description: 'The lowest verifier score, from 0 to 1, at which a correct teacher run is kept. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                              minWords: {description: "A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not\ncounted. Default: 0.", maximum: 100000000, minimum: 0, type: integer}
                              unreflectedShare: {description: "The share of teacher runs with no reflection step that is kept. Default: 0.5, but 0 for maths and code, and 1 for\na scripted teacher, a program or the `native` dialect.", maximum: 1, minimum: 0, nullable: true, type: number}
                            type: object
                          instant:
                            description: The quality filters for teacher runs in instant mode.
                            properties:
                              correctedRepeats: {description: 'The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data. Default: 2.', maximum: 100, minimum: 1, type: integer}
                              lowCheck: {description: "The team scores its own answer before giving it. A teacher run whose first score was at most this, and which\nstill ended correct, counts as self-corrected. Default: 2.", maximum: 3, minimum: 1, type: integer}
                              maxWords: {description: "A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not\ncounted.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minScore: {description: 'The lowest verifier score, from 0 to 1, at which a correct teacher run is kept. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                              minWords: {description: "A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not\ncounted. Default: 0.", maximum: 100000000, minimum: 0, type: integer}
                            type: object
                          reasoning:
                            description: The quality filters for teacher runs in reasoning mode.
                            properties:
                              correctedRepeats: {description: 'The number of times that a self-corrected teacher run (see `lowCheck`) is repeated in the training data. Default: 2.', maximum: 100, minimum: 1, type: integer}
                              lowCheck: {description: "The team scores its own answer before giving it. A teacher run whose first score was at most this, and which\nstill ended correct, counts as self-corrected. Default: 2.", maximum: 3, minimum: 1, type: integer}
                              maxWords: {description: "A teacher run is dropped if the text that the student would write has more words than this. Tool calls are not\ncounted.", maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minScore: {description: 'The lowest verifier score, from 0 to 1, at which a correct teacher run is kept. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                              minWords: {description: "A teacher run is dropped if the text that the student would write has fewer words than this. Tool calls are not\ncounted. Default: 0.", maximum: 100000000, minimum: 0, type: integer}
                            type: object
                        type: object
                      imports:
                        description: Files of teacher runs that you already have. They can be used alone, or together with a team or a teacher.
                        items:
                          properties:
                            encoding: {description: 'The text encoding of the file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                            file: {description: The path of a file of teacher runs that another agent or tool recorded., nullable: true, type: string}
                            layout:
                              description: "The format of the file's rows. Default: detected for each row."
                              enum: [messages, smolagents, alpaca]
                              nullable: true
                              type: string
                            rollouts: {description: "The name under which you recorded rollouts through the SDK, to use in place of `file`. Each one's reward is its\nscore. It needs the `native` dialect.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                            trusted: {description: "Whether an imported teacher run counts as correct when there is no known answer to check it against. Default:\ntrue for a file in the `native` dialect, otherwise false.", nullable: true, type: boolean}
                          type: object
                          x-kubernetes-validations:
                          - {message: Set file or rollouts, rule: has(self.file) != has(self.rollouts)}
                          - {message: layout and encoding are a file's, rule: has(self.file) || !has(self.layout) && !has(self.encoding)}
                        maxItems: 1000
                        type: array
                      maxDollars: {description: "The most dollars that the teacher may spend, over all restarts. Tasks that have started are finished, so the cost\ncan go over by that of `concurrency` tasks.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                      maxTasks: {description: 'The most training tasks that the teacher works on. Default: all of them.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                      options: {description: Options that are passed to the scripted teacher. Each teacher defines its own., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                      overlap:
                        description: How training questions that overlap with held-out questions are found and dropped.
                        properties:
                          sets:
                            description: "More task files, such as benchmarks, to keep out of the data set. The recipe's own validation and test tasks are\nalways kept out."
                            items:
                              properties:
                                answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                                contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                                encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                                file: {description: The path of a task file whose questions must stay out of the training data., type: string}
                                include:
                                  description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                                  items: {maxLength: 512, minLength: 1, type: string}
                                  maxItems: 100
                                  type: array
                                preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                                questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                                sheets:
                                  description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                                  items: {maxLength: 512, minLength: 1, type: string}
                                  maxItems: 100
                                  type: array
                                solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                                sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                                tagKeys:
                                  description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                                  items: {maxLength: 512, minLength: 1, type: string}
                                  maxItems: 16
                                  type: array
                              required: [file]
                              type: object
                            maxItems: 100
                            type: array
                          share: {description: "A training question is dropped if it contains at least this share of a held-out question's passages. Default: 0.5.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                          words: {description: 'The length in words of the passages (n-grams) that are compared to find overlap. Default: 13.', maximum: 100, minimum: 3, type: integer}
                        type: object
                      rlSelection:
                        description: Sets hard tasks aside for RL, chosen by a model's pass rate. It needs a `team`.
                        nullable: true
                        properties:
                          maxPassRate: {description: "A task is chosen for RL only if the model's pass rate on it, from 0 to 1, is at most this. Default: 0.3.", maximum: 1, minimum: 0, type: number}
                          model: {description: "The model whose pass rate measures how hard a task is. Default: the team's model for reasoning mode.", maxLength: 512, minLength: 1, nullable: true, type: string}
                          tasks: {description: The number of hard training tasks to set aside for RL., maximum: 100000000, minimum: 1, type: integer}
                          tries: {description: 'The number of answers that are sampled for each task, without tools, to measure its pass rate. Default: 32.', maximum: 64, minimum: 1, type: integer}
                        required: [tasks]
                        type: object
                      routing:
                        description: How each task is attempted in several modes, and which of its teacher runs are kept.
                        properties:
                          alwaysSolvedShare: {description: "The share of very easy tasks that is kept in the data set. A task is very easy if its best mode solved it in\nevery one of several teacher runs. Default: 0.25.", maximum: 1, minimum: 0, type: number}
                          modes:
                            description: "The modes in which the team attempts each task. Default: all of the student's modes."
                            items:
                              enum: [instant, reasoning, agentic]
                              type: string
                            maxItems: 3
                            minItems: 1
                            nullable: true
                            type: array
                          runsPerTask: {description: "The most teacher runs of one task that are kept in the data set. In the `native` dialect, it limits imported\nconversations only if it is set. Default: 1.", maximum: 64, minimum: 1, type: integer}
                          tries: {description: "The number of teacher runs made of each task in each mode. Default: 4 for the `a2fm` and `native` dialects,\nbut 1 for the others and for a program.", maximum: 64, minimum: 1, nullable: true, type: integer}
                        type: object
                      teacher: {description: "The name of a scripted teacher, such as `rehearsal`, that solves the training tasks in place of a team. With\n`solution`, each environment's own solution does.", maxLength: 512, nullable: true, type: string}
                      team:
                        description: "A team of teacher agents, played by real models, that solves the training tasks. In an environment, its model for\nagentic mode works alone, with no reviewer."
                        nullable: true
                        properties:
                          fold: {description: "Whether the work of `program`'s agents is folded into one trajectory, from which the student learns to work\nalone. Otherwise each of their conversations is kept as it was. Default: true unless `agent.program` is set.", nullable: true, type: boolean}
                          maxRounds: {description: "The most rounds of thinking and tool calls that the team may spend on one task. `agent.limits.steps` also limits\nthem. A program has limits of its own. Default: 20.", maximum: 1000, minimum: 1, type: integer}
                          model: {description: "The model that plays the team's roles: `chat/NAME` for an entry of `AFM_CHAT_MODELS`, or a registered version.", maxLength: 512, minLength: 1, type: string}
                          modelPrices:
                            additionalProperties:
                              description: Prices in dollars. The default token prices are those of the A²FM paper.
                              properties:
                                inputPerThousand: {description: 'The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results. Default: 0.00028.', minimum: 0, type: number}
                                outputPerThousand: {description: 'The price in dollars of 1,000 tokens that the model generates. Default: 0.00084.', minimum: 0, type: number}
                                toolFees:
                                  additionalProperties: {minimum: 0, type: number}
                                  description: The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free.
                                  type: object
                              type: object
                            description: Token prices for individual teacher models, by the model's name. They replace `prices` for those models.
                            maxProperties: 100
                            type: object
                          modes:
                            description: 'A different teacher model for some modes, such as `{reasoning: chat/reasoner}`.'
                            properties:
                              agentic: {maxLength: 512, minLength: 1, type: string}
                              instant: {maxLength: 512, minLength: 1, type: string}
                              reasoning: {maxLength: 512, minLength: 1, type: string}
                            type: object
                          prices:
                            description: "The prices of the teachers' tokens and tools. Set them to what you really pay, since `maxDollars` is counted with\nthem."
                            properties:
                              inputPerThousand: {description: 'The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results. Default: 0.00028.', minimum: 0, type: number}
                              outputPerThousand: {description: 'The price in dollars of 1,000 tokens that the model generates. Default: 0.00084.', minimum: 0, type: number}
                              toolFees:
                                additionalProperties: {minimum: 0, type: number}
                                description: The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free.
                                type: object
                            type: object
                          program:
                            description: "Your own system of agents, which works in place of the built-in roles, with `model` answering all of its calls.\nDefault: `agent.program`, if that is set."
                            nullable: true
                            properties:
                              command: {description: "The command that is started for each episode: a line for the shell, or a list of a program and its arguments.\nSet this or `url`.", nullable: true, x-kubernetes-preserve-unknown-fields: true}
                              env:
                                additionalProperties: {maxLength: 30000, pattern: '^[^\x00]*$', type: string}
                                description: Environment variables for the command. They are stored with the recipe, so put keys in `passEnv` or `secrets`.
                                maxProperties: 100
                                type: object
                              files:
                                description: "The paths of files or folders that hold the agent's code. When they change, the stages that use the agent run\nagain. A script that the command names counts without being listed."
                                items: {type: string}
                                maxItems: 100
                                type: array
                              folder: {description: "The folder in which the command starts on this machine. Default: the recipe's folder.", nullable: true, type: string}
                              image: {description: 'The container image from which the command runs on a cluster, in a new pod for each episode. It needs bash.', maxLength: 512, nullable: true, pattern: ^\S+$, type: string}
                              limits:
                                description: The limits of time, calls and tokens at which the program is stopped, and its episode is wrong.
                                properties:
                                  calls: {description: 'The most calls to the model that the program may make for one task, including those of its sub-agents. Default: 100.', maximum: 1000, minimum: 1, type: integer}
                                  outputTokens: {description: "The most tokens that the model may generate for one task, over all of the program's calls. Default: the model's\nown `limits.outputTokens`.", maximum: 1000000, minimum: 1, nullable: true, type: integer}
                                  seconds: {description: 'The seconds that the program may take for one task. Time that it spends waiting for the model does not count. Default: 600.', exclusiveMinimum: true, maximum: 86400, minimum: 0, type: number}
                                type: object
                              passEnv:
                                description: "The names of environment variables that the command inherits, such as the key of one of its tools. It otherwise\ninherits only the likes of `PATH` and `HOME`. A pod inherits none."
                                items: {maxLength: 200, pattern: '^[A-Za-z_][A-Za-z0-9_]*$', type: string}
                                maxItems: 100
                                type: array
                              secrets:
                                description: "The names of Secrets whose keys become the command's environment variables on a cluster. The chart's value\n`programs.secrets` must list each for the project."
                                items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                                maxItems: 20
                                type: array
                              url: {description: 'The URL of an agent that is already running, to which each episode is posted. Set this or `command`.', maxLength: 2000, nullable: true, pattern: '^https?://[^\s/?#]+\S*$', type: string}
                            type: object
                            x-kubernetes-validations:
                            - {message: 'env, passEnv, image and secrets are for a command, and an agent at a URL has its own', rule: '!has(self.url) || !has(self.env) && !has(self.passEnv) && !has(self.image) && !has(self.secrets)'}
                            - {message: 'secrets are given to a pod, which needs an image', rule: has(self.image) || !has(self.secrets) || self.secrets.size() == 0}
                          reflectEvery: {description: "The number of rounds of tool calls between the team's reflections on its progress. 0 turns reflection off.\nDefault: 1 for the `code` dialect, otherwise 2.", maximum: 1000, minimum: 0, nullable: true, type: integer}
                          replyTokens: {description: "The most tokens in one reply of a teacher model, limited to half of its context. If a prompt does not fit in the\nrest, its oldest tool results are left out. Default: 4096.", maximum: 1048576, minimum: 16, type: integer}
                          retries: {description: "How many times a teacher model is asked again when its reply is cut off or lacks the line that its role must\nwrite, such as `ANSWER:`. A refusal lacks that line too. Default: 2.", maximum: 10, minimum: 0, type: integer}
                          review: {description: 'Whether a reviewer model reads each correct teacher run to check that it followed the instructions. Default: true.', type: boolean}
                          roles:
                            description: 'A different teacher model for some roles, such as `{planner: chat/large}`. It takes precedence over `modes`.'
                            properties:
                              code: {maxLength: 512, minLength: 1, type: string}
                              crawl: {maxLength: 512, minLength: 1, type: string}
                              planner: {maxLength: 512, minLength: 1, type: string}
                              reflector: {maxLength: 512, minLength: 1, type: string}
                              reviewer: {maxLength: 512, minLength: 1, type: string}
                              search: {maxLength: 512, minLength: 1, type: string}
                              solver: {maxLength: 512, minLength: 1, type: string}
                              thinker: {maxLength: 512, minLength: 1, type: string}
                              tool: {maxLength: 512, minLength: 1, type: string}
                              verifier: {maxLength: 512, minLength: 1, type: string}
                            type: object
                          sampling:
                            description: How the teacher models' tokens are sampled.
                            properties:
                              frequencyPenalty: {description: "The amount subtracted from a token's logit for each time that the model has already generated it in this turn. Default: 0.0.", maximum: 2, minimum: -2, type: number}
                              presencePenalty: {description: 'The amount subtracted from the logit of any token that the model has already generated in this turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                              temperature: {description: 'The sampling temperature. Higher values give more varied text, and 0 always picks the likeliest token. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                              topP: {description: "Each token is drawn only from the likeliest tokens whose probabilities add up to this value. 1 allows every\ntoken. Default: 1.0.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                            type: object
                        required: [model]
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set team or teacher, not both', rule: '!has(self.team) || !has(self.teacher)'}
                    - {message: 'Set team, teacher or imports', rule: has(self.team) || has(self.teacher) || has(self.imports) && self.imports.size() > 0}
                    - {fieldPath: .options, message: are a scripted teacher's, rule: has(self.teacher) || !has(self.options) || size(dyn(self.options)) == 0}
                    - {message: 'rlSelection, routing.modes and routing.tries need a team', rule: 'has(self.team) || !has(self.rlSelection) && !has(self.?routing.modes) && !has(self.?routing.tries)'}
                  environments:
                    description: "A list of the environments that the run trains and tests in. Each keeps state for an episode, has tools of\nits own, and can score the episode."
                    items:
                      properties:
                        answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                        contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                        encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                        file: {description: "The path of a task file whose tasks run in this environment. Default: the rows of `tasks.file` that name it, or\nelse the tasks that the environment lists.", nullable: true, type: string}
                        include:
                          description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                          items: {maxLength: 512, minLength: 1, type: string}
                          maxItems: 100
                          type: array
                        name: {description: 'The name of a built-in environment, or of one that a package installs under `afm.environments`.', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                        options: {description: "Options that are passed to the environment. Each environment defines its own, and a task's row can replace\nthem one by one.", type: object, x-kubernetes-preserve-unknown-fields: true}
                        preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                        questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                        seeds:
                          description: "Starts each task from many seeds, and holds out seeds in place of tasks. It is on by default only for an\nenvironment that lists no tasks."
                          nullable: true
                          properties:
                            test: {description: 'The number of further seeds for each task, which are held out for the evaluation and the gate. Default: 200.', maximum: 1000000, minimum: 0, type: integer}
                            train: {description: "The number of seeds from which each of the environment's tasks is started for training. Default: 1000.", maximum: 1000000, minimum: 0, type: integer}
                            validation: {description: "The number of further seeds for each task, which are held out to choose RL's checkpoint. Default: 50.", maximum: 1000000, minimum: 0, type: integer}
                          type: object
                        sheets:
                          description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                          items: {maxLength: 512, minLength: 1, type: string}
                          maxItems: 100
                          type: array
                        slice: {description: "The tag of this environment's tasks, under which reports and the gate show them. Default: `name`.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                        solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                        sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                        tagKeys:
                          description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                          items: {maxLength: 512, minLength: 1, type: string}
                          maxItems: 16
                          type: array
                        weight: {description: "This environment's relative share of RL's queries and of `distill.maxTasks`. With 0 it is only evaluated.\nDefault: 1, which is also the weight of all other tasks together.", maximum: 1000000.0, minimum: 0, nullable: true, type: number}
                      required: [name]
                      type: object
                    maxItems: 100
                    type: array
                  evaluate:
                    description: The evaluation stage, which measures each checkpoint on the test tasks.
                    nullable: true
                    properties:
                      checkpoints:
                        description: "The checkpoints that are evaluated, of `base`, `sft` and `rl`. The gate evaluates any other that it needs.\nDefault: all that the recipe makes."
                        items:
                          enum: [base, sft, rl]
                          type: string
                        maxItems: 3
                        type: array
                      concurrency: {description: 'The number of episodes that run at the same time. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                      forcedModes: {description: "Whether every task is also run with each mode forced, so that the report can set the model's own choice against\neach mode and the oracle. With three modes, that makes four times as many episodes. Default: false.", type: boolean}
                      greedy: {description: "Whether each checkpoint is also evaluated at temperature 0, and reported as `base_greedy`, `rl_greedy` and so on.\nThe gate still uses the checkpoint's own sampling. Default: false.", type: boolean}
                      maxTasks: {description: "The most tasks on which each checkpoint is evaluated. They are the same ones every time. Default: all of the\nsplit's.", maximum: 100000000, minimum: 1, nullable: true, type: integer}
                      prices:
                        description: The prices with which the cost of an answer is calculated.
                        properties:
                          inputPerThousand: {description: 'The price in dollars of 1,000 input tokens, which are those of the prompt and of tool results. Default: 0.00028.', minimum: 0, type: number}
                          outputPerThousand: {description: 'The price in dollars of 1,000 tokens that the model generates. Default: 0.00084.', minimum: 0, type: number}
                          toolFees:
                            additionalProperties: {minimum: 0, type: number}
                            description: The price in dollars of each tool call that ran, by the tool's name. Tools that are not listed are free.
                            type: object
                        type: object
                      split:
                        description: "The held-out tasks on which the checkpoints are evaluated. Use `validation` while you tune a recipe, which must\nthen have no `promote` section, so that the test tasks stay unseen. Default: \"test\"."
                        enum: [test, validation]
                        type: string
                    type: object
                  model:
                    description: The model that training starts from, and its name in the registry.
                    nullable: true
                    properties:
                      name: {description: "The model's name in the registry, where SFT and RL each add a version. Default: the recipe's name.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      precision:
                        description: "The number format of checkpoints and matrix products. `auto` is bfloat16 where the hardware supports it. The\noptimiser always uses float32. Default: \"float32\"."
                        enum: [float32, bfloat16, auto]
                        type: string
                      pretrained: {description: "Starts from a model on the Hugging Face hub, or from a folder whose path begins with `.`, `/` or `~`. Its weights\nmust be safetensors.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      registered: {description: "Starts from a registered version, given as NAME:VERSION or NAME@ALIAS and resolved when the stage first runs. It\nkeeps its agent settings unless the recipe has an `agent` section.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      scratch:
                        description: Starts from a small Llama with random weights, and a tokenizer learned from the run's training text.
                        nullable: true
                        properties:
                          heads: {description: 'The number of attention heads in each layer. Default: 4.', maximum: 128, minimum: 1, type: integer}
                          layers: {description: 'The number of transformer layers in the model. Default: 3.', maximum: 64, minimum: 1, type: integer}
                          vocabulary: {description: 'The most tokens in the vocabulary of the tokenizer that is learned. Default: 1024.', maximum: 262144, minimum: 300, type: integer}
                          width: {description: 'The hidden size of the model. It must be a multiple of twice `heads`. Default: 128.', maximum: 8192, minimum: 8, type: integer}
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .width, message: must be a multiple of twice heads, rule: 'self.?width.orValue(128) % (2 * self.?heads.orValue(4)) == 0'}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set exactly one of pretrained, registered, scratch', rule: '(has(self.pretrained) ? 1 : 0) + (has(self.registered) ? 1 : 0) + (has(self.scratch) ? 1 : 0) == 1'}
                    - {fieldPath: .registered, message: A chat model cannot be trained, rule: "!self.?registered.orValue(\"\").startsWith('chat/')"}
                  modelBackend:
                    description: "The inference engine on which RL and evaluation must sample: `vllm`, or the built-in `embedded`. A run that\ncannot have it is refused before it starts. Default: `AFM_MODEL_BACKEND`."
                    enum: [embedded, vllm]
                    nullable: true
                    type: string
                  project: {description: "The project that owns the run's tasks, data sets and models. Default: \"default\".", maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  promote:
                    description: The gate, which decides whether the last checkpoint is good enough to be served.
                    nullable: true
                    properties:
                      alias: {description: 'The registry alias that moves to the candidate if it passes the gate. Default: "production".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      baseline:
                        description: "The checkpoint that the candidate is compared with while no version has the alias: the starting model (`base`) or\nthe result of SFT (`sft`)."
                        enum: [base, sft]
                        nullable: true
                        type: string
                      floor: {description: 'The lowest accuracy, from 0 to 1, that the candidate may have.', maximum: 1, minimum: 0, nullable: true, type: number}
                      floorBySlice:
                        additionalProperties: {maximum: 1, minimum: 0, type: number}
                        description: The lowest accuracy, from 0 to 1, on single slices, by their tag. For those slices it replaces `sliceFloor`.
                        maxProperties: 100
                        type: object
                      margin: {description: 'The loss of accuracy against the incumbent or baseline that the gate tolerates. 0.02 is two percentage points. Default: 0.02.', maximum: 1, minimum: 0, type: number}
                      maxCostOfPass: {description: The most dollars that the candidate may spend per correct answer., exclusiveMinimum: true, minimum: 0, nullable: true, type: number}
                      minFormatRate: {description: The lowest share of the candidate's episodes that must follow the dialect's format., maximum: 1, minimum: 0, nullable: true, type: number}
                      minTasks: {description: 'The fewest scored test tasks on which the gate decides. With fewer, it is inconclusive. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                      sliceFloor: {description: "The lowest accuracy, from 0 to 1, that the candidate may have on any slice, which is the test tasks that share a\ntag.", maximum: 1, minimum: 0, nullable: true, type: number}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set baseline or floor: the first version has no incumbent to be compared with', rule: has(self.baseline) || has(self.floor)}
                  rl:
                    description: The reinforcement learning stage, which trains the model on the rewards of its own rollouts.
                    nullable: true
                    properties:
                      algorithm:
                        description: "The RL algorithm. It sets the defaults of `groups`, `reward` and `objective`. `apo` also forces modes in some\nrollouts, and needs the `a2fm` or `native` dialect. `opd` is on-policy distillation from `teacher`, with no\nreward. Default: \"apo\"."
                        enum: [apo, grpo, dapo, opd]
                        type: string
                      apo:
                        description: "The settings of APO (Adaptive Policy Optimization), which teaches the model to choose the cheapest mode that\nworks."
                        properties:
                          adaptiveReward: {description: "Whether choosing a costly mode on an easy query is penalised. If false, groups are sampled as before and only\naccuracy and format are rewarded, which shows what the penalty adds. Default: true.", type: boolean}
                          adaptiveRollouts: {description: 'The number of rollouts of each query in which the model chooses its own mode (γ in the paper). Default: 3.', maximum: 64, minimum: 1, type: integer}
                          easyFrom: {description: 'A query counts as easy when at least this share of its forced instant rollouts are correct (τ in the paper). Default: 0.5.', maximum: 1, minimum: 0, type: number}
                          failingModeShare: {description: "The share of queries on which a forced mode is still sampled once it is known to fail on the task or its slice.\nThose count for more, so rewards stay the same in expectation. 1 always samples every mode, as the paper does. Default: 1.0.", maximum: 1, minimum: 0.05, type: number}
                          forcedRollouts: {description: "The number of rollouts of each query that are forced into each of the model's modes (ρ in the paper). Default: 3.", maximum: 64, minimum: 0, type: integer}
                          penaltyExponent: {description: 'The exponent of the penalty for choosing a costly mode on an easy query (α in the paper). Default: 2.0.', exclusiveMinimum: true, minimum: 0, type: number}
                        type: object
                        x-kubernetes-validations:
                        - {message: A group needs at least two rollouts, rule: '3 * self.?forcedRollouts.orValue(3) + self.?adaptiveRollouts.orValue(3) >= 2'}
                      concurrency: {description: 'The number of rollouts that run at the same time. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                      contextParallelSize: {description: "The number of workers that share each micro-batch. Each holds that part of its tokens, so longer examples fit in\nmemory. It must divide `workers` and the model's attention heads, and does not change the gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                      curriculum:
                        description: "Tracks which tasks' groups still teach, and draws those more often. The shares of `mix` hold. `{}` turns it on\nwith its defaults. If unset, all of a tag's tasks come up before any comes again."
                        nullable: true
                        properties:
                          probeRollouts: {description: "The number of a group's rollouts that are sampled first, if its task is unlikely to teach. If their rewards are\nall equal, the rest are not sampled. Only for GRPO and DAPO. Default: every group is sampled whole.", maximum: 255, minimum: 2, nullable: true, type: integer}
                          repeatShare: {description: "The largest share of a tag's queries that repeat a task whose recent groups taught. The others go through the\ntag's tasks in a shuffled order. 0 repeats no task before its turn. Default: 0.3.", maximum: 0.9, minimum: 0, type: number}
                          retryShare: {description: "The lowest chance that a task is drawn when its turn comes, however little it or its slice has taught. 1 passes\nover no task. Default: 0.2.", maximum: 1, minimum: 0.01, type: number}
                        type: object
                      decayShare: {description: 'The share of the steps, at the end, over which the learning rate falls to zero along a cosine. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                      groups:
                        description: How the group of rollouts for each query is sampled.
                        properties:
                          maxResamples: {description: "Above 0, this turns on dynamic sampling: groups whose rewards are all equal are dropped and new queries replace\nthem, up to this many times `queriesPerStep` in one step. Its earlier name, `refills`, still works. Default: 0.", maximum: 100, minimum: 0, type: integer}
                          refills: {description: 'The earlier name of `maxResamples`, which still works.', maximum: 100, minimum: 0, type: integer}
                          size: {description: "The number of rollouts sampled for each query. GRPO and DAPO need at least 2, and OPD's default is 4. APO takes\nits group size from the `apo` section. Default: 8.", maximum: 256, minimum: 1, type: integer}
                        type: object
                        x-kubernetes-validations:
                        - {message: 'maxResamples and refills are two names of one setting, and their values differ. Set only maxResamples', rule: '!has(self.maxResamples) || !has(self.refills) || self.maxResamples == self.refills'}
                      guards:
                        description: Checks that stop the run when training collapses or a service fails.
                        properties:
                          consecutiveSteps: {description: "The number of consecutive steps that must break a guard's limit before the run is stopped. Its earlier name, `patience`, still works. Default: 5.", maximum: 10000, minimum: 1, type: integer}
                          maxSamplerGap: {description: "The run stops if the sampler's log-probabilities differ from the trainer's by more than this on average. One step\nis enough, unless its rollouts are stale. Default: 0.1.", exclusiveMinimum: true, minimum: 0, type: number}
                          maxUnscoredShare: {description: "The run stops with an outage, and registers nothing, if the share of each step's rollouts that are unscored stays\nabove this. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                          minEntropyShare: {description: "The run stops if the policy's entropy stays below this share of its highest value. 0 turns this guard off. Default: 0.05.", maximum: 1, minimum: 0, type: number}
                          minFormatShare: {description: "The run stops if the rate of well-formed rollouts stays below this share of its best value, provided that the\nbest was over 0.1. 0 turns this guard off. Default: 0.25.", maximum: 1, minimum: 0, type: number}
                          minRewardShare: {description: "The run stops if the mean reward stays below this share of its best value, provided that the best was over 0.1. 0\nturns this guard off. Default: 0.25.", maximum: 1, minimum: 0, type: number}
                          patience: {description: 'The earlier name of `consecutiveSteps`, which still works.', maximum: 10000, minimum: 1, type: integer}
                        type: object
                        x-kubernetes-validations:
                        - {message: 'consecutiveSteps and patience are two names of one setting, and their values differ. Set only consecutiveSteps', rule: '!has(self.consecutiveSteps) || !has(self.patience) || self.consecutiveSteps == self.patience'}
                      learningRate: {description: 'The peak learning rate of the AdamW optimiser, which is reached after warm-up. Default: 1e-06.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                      lora:
                        description: Trains LoRA adapters in place of the whole model. If unset, every weight is trained.
                        nullable: true
                        properties:
                          alpha: {description: "The LoRA scaling factor: an adapter's output is multiplied by `alpha` / `rank`. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                          rank: {description: 'The rank of each LoRA adapter. A higher rank trains more parameters. Default: 16.', maximum: 512, minimum: 1, type: integer}
                        type: object
                      maxGradientNorm: {description: 'The norm at which the gradient is clipped before each update. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                      maxStaleness: {description: 'The number of steps by which sampling may run ahead of training. 0 is on-policy, which APO requires. Default: 0.', maximum: 16, minimum: 0, type: integer}
                      microBatchTokens: {description: "The most tokens in one forward and backward pass. Lower it to save memory, which does not change the gradient. A\nlonger example gets a pass to itself. Default: 4096.", maximum: 100000000, minimum: 1, type: integer}
                      miniBatches: {description: 'The number of optimiser updates in one step, each on whole groups. It must be 1 for APO. Default: 1.', maximum: 65536, minimum: 1, type: integer}
                      mix:
                        additionalProperties: {minimum: 0, type: number}
                        description: "The relative weights with which queries are drawn, by task tag, such as `{fact: 3, math: 1}`. Default: the\nweights of the task files and environments, or else every training task is equally likely."
                        type: object
                      objective:
                        description: The clipping, averaging and KL term of the policy loss.
                        properties:
                          clipHigh: {description: "The upper PPO clip range: the ratio of a token's new probability to its old one is clipped at 1 plus this. Default: 0.2.", exclusiveMinimum: true, minimum: 0, type: number}
                          clipLow: {description: "The lower PPO clip range: the ratio of a token's new probability to its old one is clipped at 1 minus this. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                          dualClip: {description: "The upper bound on the probability ratio of a token whose advantage is negative (dual-clip PPO). If unset, there\nis none.", exclusiveMinimum: true, minimum: 1, nullable: true, type: number}
                          klWeight: {description: "The weight in the loss of the KL divergence from the model that RL started with. Above 0, each step takes one\nmore forward pass, through that model. Default: 0.0.", minimum: 0, type: number}
                          maxImportanceWeight: {description: "The cap on the importance weight that corrects for a difference between the sampler's log-probabilities and the\ntrainer's. Default: 2.0.", minimum: 1, type: number}
                          mean:
                            description: "How the loss is averaged. With `sequence` every rollout has the same weight, and with `token` every token does,\nso that long rollouts count for more. Default: \"sequence\"."
                            enum: [sequence, token]
                            type: string
                        type: object
                      queriesPerStep: {description: 'The number of queries (training tasks) in one step. A group of rollouts is sampled for each. Default: 16.', maximum: 65536, minimum: 1, type: integer}
                      restarts: {description: 'How many times the training processes are restarted after one of them is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                      reward:
                        description: How the verifier's score is combined with format and length terms into the reward.
                        properties:
                          badFormatReward: {description: "If set, an episode that breaks the dialect's format gets exactly this reward, whatever it answered.", maximum: 1, minimum: -100, nullable: true, type: number}
                          formatWeight: {description: "The share of the reward that is given for following the dialect's format. The rest is for the answer. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                          overlongShare: {description: "The share of `agent.limits.outputTokens` in which long episodes are penalised. With 0.25 and a limit of 1,000,\nthe penalty grows from 0 at 750 tokens to 1 at 1,000. 0 turns the penalty off. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                          repetitionPenalty: {description: "The amount subtracted from the reward of an episode that makes the same tool call twice. Calls of an\nenvironment's tools do not count. Default: 0.0.", maximum: 100, minimum: 0, type: number}
                          requireFormat: {description: "If true, an episode that breaks the dialect's format earns nothing for its answer, even a correct one. Default: false.", type: boolean}
                        type: object
                      rolloutWorkers: {description: "The number of Ray actors that run the rollouts. With 0, the trainer's own process runs them. Default: 0.", maximum: 1024, minimum: 0, type: integer}
                      saveEvery: {description: 'The number of steps between saves of the training state. An interrupted run resumes from the last save. Default: 20.', maximum: 100000000, minimum: 1, type: integer}
                      selection:
                        description: "Has the starting model attempt the training tasks first, and trains only on those that it sometimes solves and\nsometimes fails. If unset, every training task is used."
                        nullable: true
                        properties:
                          maxPassRate: {description: "A task is chosen only if the starting model's pass rate on it, from 0 to 1, is at most this. Default: 0.9.", maximum: 1, minimum: 0, type: number}
                          minPassRate: {description: "A task is chosen only if the starting model's pass rate on it, from 0 to 1, is at least this. Default: 0.1.", maximum: 1, minimum: 0, type: number}
                          tasks: {description: "The number of training tasks to choose. The first pass ends when it has found them. Default: every task whose\npass rate is in range.", maximum: 100000000, minimum: 1, nullable: true, type: integer}
                          tries: {description: "The number of rollouts that are sampled for each task, at RL's temperature, to measure its pass rate. Default: 8.", maximum: 64, minimum: 2, type: integer}
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .minPassRate, message: is over maxPassRate, rule: 'self.?minPassRate.orValue(0.1) <= self.?maxPassRate.orValue(0.9)'}
                      steps: {description: "The number of RL steps. Each samples rollouts, scores them, trains on them and sends the new weights to the\nsampler. Default: 100.", maximum: 100000000, minimum: 1, type: integer}
                      teacher:
                        description: "A model with the student's tokenizer, which judges each token that the student samples. With `opd` that is the\nwhole signal, and with `grpo` or `dapo` it is added to the reward's."
                        nullable: true
                        properties:
                          pretrained: {description: "A teacher on the Hugging Face hub, or in a folder whose path begins with `.`, `/` or `~`. It runs in\n`model.precision`.", maxLength: 512, minLength: 1, nullable: true, type: string}
                          registered: {description: 'A teacher in the registry, given as NAME:VERSION or NAME@ALIAS and resolved when the stage first runs.', maxLength: 512, minLength: 1, nullable: true, type: string}
                          weight: {description: "The weight in the loss of the KL divergence from the teacher. In GRPO and DAPO it sets the teacher's pull against\nthe reward's, whose advantages have a standard deviation of 1. Default: 1.0.", exclusiveMinimum: true, maximum: 1000, minimum: 0, type: number}
                        type: object
                        x-kubernetes-validations:
                        - {message: 'Set exactly one of pretrained, registered', rule: has(self.pretrained) != has(self.registered)}
                        - {fieldPath: .registered, message: A chat model gives no log-probs of the student's tokens. Use it in spec.distill, rule: "!self.?registered.orValue(\"\").startsWith('chat/')"}
                      temperature: {description: "The sampling temperature of rollouts. They use no top-p and no penalties, and their context is never\nshortened. Default: 1.0.", maximum: 2, minimum: 0.01, type: number}
                      validateEvery: {description: "The number of steps between validations. The rollouts of these steps are stored, and their checkpoints are\nkept for as long as they could be chosen. Default: 20.", maximum: 100000000, minimum: 1, type: integer}
                      validationTasks: {description: 'The most tasks of the validation split that each validation uses. Default: 500.', maximum: 100000000, minimum: 1, type: integer}
                      validationTolerance: {description: "The stage keeps the checkpoint with the cheapest answers among those whose validation accuracy is within this of\nthe best. 0.01 is one percentage point. Default: 0.01.", maximum: 1, minimum: 0, type: number}
                      warmupShare: {description: 'The share of the steps, at the start, over which the learning rate rises linearly to its peak. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                      weightDecay: {description: "AdamW's weight decay. It applies to weight matrices only, not to biases or norms. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                      workers: {description: "The number of training processes (ranks), one per GPU, that share the model and each batch. It does not change\nthe gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
                    - {fieldPath: .maxStaleness, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?maxStaleness.orValue(0) == 0"}
                    - {fieldPath: .miniBatches, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?miniBatches.orValue(1) == 1"}
                    - {fieldPath: .groups.size, message: APO's groups are sized in apo, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?groups.?size.orValue(8) == 8"}
                    - {fieldPath: .apo, message: 'is set, and the algorithm is another', rule: "!(self.?algorithm.orValue(\"apo\") != 'apo') || self.?apo.?forcedRollouts.orValue(3) == 3 && self.?apo.?adaptiveRollouts.orValue(3) == 3 && self.?apo.?penaltyExponent.orValue(2.0) == 2.0 && self.?apo.?easyFrom.orValue(0.5) == 0.5 && self.?apo.?adaptiveReward.orValue(true) == true && self.?apo.?failingModeShare.orValue(1.0) == 1.0"}
                    - {fieldPath: .miniBatches, message: is over queriesPerStep, rule: 'self.?miniBatches.orValue(1) <= self.?queriesPerStep.orValue(16)'}
                    - {fieldPath: .curriculum.probeRollouts, message: APO's groups are sampled whole, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?curriculum.?probeRollouts.orValue(0) == 0"}
                    - {fieldPath: .curriculum.probeRollouts, message: must be below groups.size, rule: 'self.?curriculum.?probeRollouts.orValue(0) < self.?groups.?size.orValue(8)'}
                    - {fieldPath: .apo.failingModeShare, message: 'cannot be below 1 with objective.klWeight or a mean over tokens, which need every rollout', rule: "self.?apo.?failingModeShare.orValue(1.0) == 1.0 || (self.?objective.?klWeight.orValue(0.0) == 0.0 && self.?objective.?mean.orValue(\"sequence\") == 'sequence')"}
                    - {fieldPath: .apo.failingModeShare, message: 'cannot be below 1 with apo.forcedRollouts of 0, since no mode is then forced', rule: 'self.?apo.?failingModeShare.orValue(1.0) == 1.0 || self.?apo.?forcedRollouts.orValue(3) > 0'}
                    - {fieldPath: .groups.size, message: 'A group needs at least two rollouts, whose rewards are compared', rule: "!(self.?algorithm.orValue(\"apo\") != 'opd') || self.?groups.?size.orValue(8) >= 2"}
                    - {fieldPath: .algorithm, message: 'OPD learns from a teacher, so set teacher', rule: "self.?algorithm.orValue(\"apo\") != 'opd' || has(self.teacher)"}
                    - {fieldPath: .algorithm, message: 'OPD has no reward, so it takes no reward, selection, groups.maxResamples or validationTolerance. To add a reward, use grpo or dapo with the teacher', rule: "self.?algorithm.orValue(\"apo\") != 'opd' || !has(self.selection) && self.?groups.?refills.orValue(0) == 0 && self.?groups.?maxResamples.orValue(0) == 0 && self.?validationTolerance.orValue(0.01) == 0.01 && self.?reward.?requireFormat.orValue(false) == false && self.?reward.?formatWeight.orValue(0.0) == 0.0 && !has(self.?reward.badFormatReward) && self.?reward.?repetitionPenalty.orValue(0.0) == 0.0 && self.?reward.?overlongShare.orValue(0.0) == 0.0"}
                    - {fieldPath: .teacher, message: 'APO, the default, takes no teacher. Use opd for the teacher alone, or grpo or dapo with a reward', rule: "self.?algorithm.orValue(\"apo\") != 'apo' || !has(self.teacher)"}
                    - {fieldPath: .temperature, message: 'With a teacher, temperature must be 1: the student is matched to the teacher at the temperature of its rollouts, so it would learn to undo any other', rule: '!has(self.teacher) || self.?temperature.orValue(1.0) == 1.0'}
                    - {fieldPath: .curriculum, message: 'With a teacher every group teaches, so there is nothing for curriculum to choose by', rule: '!has(self.teacher) || !has(self.curriculum)'}
                  seed: {description: 'The seed of every random draw in the run. It does not change how a task file is split. Default: 0.', minimum: 0, type: integer}
                  sft:
                    description: The supervised fine-tuning stage, which trains the model on the distilled data set.
                    nullable: true
                    properties:
                      batchSize: {description: 'The number of examples in one optimiser step, over all workers. Default: 32.', maximum: 100000000, minimum: 1, type: integer}
                      contextParallelSize: {description: "The number of workers that share each micro-batch. Each holds that part of its tokens, so longer examples fit in\nmemory. It must divide `workers` and the model's attention heads, and does not change the gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                      decayShare: {description: 'The share of the steps, at the end, over which the learning rate falls to zero along a cosine. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                      epochs: {description: 'The number of passes over the data set. Examples that are longer than the context are dropped and counted. Default: 3.', exclusiveMinimum: true, maximum: 1000, minimum: 0, type: number}
                      learningRate: {description: 'The peak learning rate of the AdamW optimiser, which is reached after warm-up. Default: 1e-05.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                      lora:
                        description: Trains LoRA adapters in place of the whole model. If unset, every weight is trained.
                        nullable: true
                        properties:
                          alpha: {description: "The LoRA scaling factor: an adapter's output is multiplied by `alpha` / `rank`. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                          rank: {description: 'The rank of each LoRA adapter. A higher rank trains more parameters. Default: 16.', maximum: 512, minimum: 1, type: integer}
                        type: object
                      maxGradientNorm: {description: 'The norm at which the gradient is clipped before each update. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                      microBatchTokens: {description: "The most tokens in one forward and backward pass. Lower it to save memory, which does not change the gradient. A\nlonger example gets a pass to itself. Default: 4096.", maximum: 100000000, minimum: 1, type: integer}
                      restarts: {description: 'How many times the training processes are restarted after one of them is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                      saveEvery: {description: 'The number of steps between saves of the training state. An interrupted run resumes from the last save. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                      validateEvery: {description: 'The number of steps between measurements of the validation loss. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                      validationShare: {description: "The share of the data set's questions, up to 500, that is held out. The checkpoint with the lowest loss on them\nis kept, or the last one if there are none. Default: 0.02.", maximum: 0.5, minimum: 0, type: number}
                      warmupShare: {description: 'The share of the steps, at the start, over which the learning rate rises linearly to its peak. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                      weightDecay: {description: "AdamW's weight decay. It applies to weight matrices only, not to biases or norms. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                      workers: {description: "The number of training processes (ranks), one per GPU, that share the model and each batch. It does not change\nthe gradient. Default: 1.", maximum: 1024, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
                  tasks:
                    description: "The questions or conversations that the run trains and tests on. A recipe that only imports logs and fine-tunes\non them may leave this out."
                    properties:
                      answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                      contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      corpus: {description: "The path of the documents that the search tool searches. Default: the generator's, or a SQuAD file's paragraphs,\nor else the corpus that `afm index` built.", nullable: true, type: string}
                      encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                      file: {description: "The path of a task file, which holds questions or conversations with their correct answers. With `include`, the\npath of a folder of such files.", nullable: true, type: string}
                      files:
                        description: A list of task files to use in place of `file`, each with its own tag, weight, verifier and column names.
                        items:
                          properties:
                            answerKey: {description: 'The field of each row that holds the correct answers, if it is not found automatically.', maxLength: 512, nullable: true, type: string}
                            contextKey: {description: "The field of each row whose text is shown before the question, such as a passage or the body of a word\nproblem.", maxLength: 512, minLength: 1, nullable: true, type: string}
                            encoding: {description: 'The text encoding of the task file, such as `cp1252`. It is needed only if the file is not Unicode.', maxLength: 512, nullable: true, type: string}
                            file: {description: 'The path of a task file, relative to `tasks.folder`. With `include`, the path of a folder of such files.', type: string}
                            include:
                              description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                              items: {maxLength: 512, minLength: 1, type: string}
                              maxItems: 100
                              type: array
                            maxCharacters: {description: "Leaves out this file's tasks whose messages and tool definitions have more characters than this. Default:\n`tasks.maxCharacters`.", maximum: 100000000, minimum: 1, nullable: true, type: integer}
                            maxTasks: {description: "Uses only this many of the file's tasks, which are taken from its splits in proportion. No task changes its split\nwhen this changes. Default: all of them.", maximum: 2000000, minimum: 1, nullable: true, type: integer}
                            preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                            questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                            sheets:
                              description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                              items: {maxLength: 512, minLength: 1, type: string}
                              maxItems: 100
                              type: array
                            solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                            sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                            tag: {description: "The tag that this file's tasks get, under which reports and the gate show them as a slice. The model never sees\nit. Default: the file's name up to its first dot.", maxLength: 512, nullable: true, type: string}
                            tagKeys:
                              description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                              items: {maxLength: 512, minLength: 1, type: string}
                              maxItems: 16
                              type: array
                            testShare: {description: "The share of this file's tasks that is held out for the evaluation and the gate. Default: `tasks.testShare`.", maximum: 1, minimum: 0, nullable: true, type: number}
                            validationShare: {description: "The share of this file's tasks that is held out to choose RL's checkpoint. Default: `tasks.validationShare`.", maximum: 1, minimum: 0, nullable: true, type: number}
                            verifier: {description: "The name of the verifier that checks this file's tasks, unless a row names its own. Default: the preset's, or\nelse `tasks.verifier`, or else the one that the file's layout calls for.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                            weight: {description: "This file's relative share of RL's queries and of `distill.maxTasks`, whatever its size. With 0 it is only\nevaluated. Default: 1.", maximum: 1000000.0, minimum: 0, nullable: true, type: number}
                          required: [file]
                          type: object
                          x-kubernetes-validations:
                          - {message: validationShare and testShare add up to more than 1, rule: 'self.?validationShare.orValue(0.0) + self.?testShare.orValue(0.0) <= 1.0'}
                        maxItems: 100
                        type: array
                      folder: {description: "The path of the folder that holds `files`. Default: the recipe's folder.", nullable: true, type: string}
                      generator: {description: "The name of a task generator, such as `rehearsal`, to use in place of a file. It makes its own splits and\ncorpus.", maxLength: 512, nullable: true, type: string}
                      include:
                        description: Where `file` is a folder, the names of the task files in it to read together. A name may hold `*` and `?`.
                        items: {maxLength: 512, minLength: 1, type: string}
                        maxItems: 100
                        type: array
                      index:
                        description: How the corpus is indexed for search.
                        properties:
                          dense: {description: 'Whether the documents are also embedded, so that searches combine keyword and vector retrieval. Default: false.', type: boolean}
                          stemmer:
                            description: 'The language whose word endings are ignored when searching the corpus. `none` turns stemming off. Default: "english".'
                            enum: [none, arabic, danish, dutch, english, finnish, french, german, greek, hungarian, italian, norwegian, portuguese, romanian, russian, spanish, swedish, tamil, turkish]
                            type: string
                        type: object
                      maxCharacters: {description: 'Leaves out the tasks whose messages and tool definitions have more characters than this. Default: no limit.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                      options: {description: Options that are passed to the task generator. Each generator defines its own., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                      preset: {description: "The name of a known benchmark, such as `gaia` or `gsm8k`. It selects that benchmark's field names and\nverifier.", maxLength: 512, nullable: true, type: string}
                      production:
                        description: Makes tasks from served requests that have feedback, alone or in addition to a file's or a generator's.
                        nullable: true
                        properties:
                          approved: {description: 'Whether an answer that a user rated as good counts as the correct answer to its question. Default: true.', type: boolean}
                          maxRequests: {description: 'The most requests with feedback that are read, starting from the newest. Default: 100000.', maximum: 2000000, minimum: 1, type: integer}
                          model: {description: "Uses only the requests that this model answered, by its name in the registry or as `chat/NAME`. Default: those of\nevery model.", maxLength: 512, nullable: true, type: string}
                        type: object
                      questionKey: {description: "The field of each row that holds the question, if it is not found automatically. Write `a.b` for a nested\nfield.", maxLength: 512, nullable: true, type: string}
                      sheets:
                        description: "The names of the sheets to read from an Excel workbook. A name may hold `*` and `?`. Default: the one visible\nsheet that has a column of questions."
                        items: {maxLength: 512, minLength: 1, type: string}
                        maxItems: 100
                        type: array
                      solutionKey: {description: "The field of each row that holds a worked solution, for the `worked-solutions` teacher to follow. No prompt shows\nit.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      sourceKey: {description: 'The field of each row whose value marks related tasks, which always go into the same split. Default: `source`.', maxLength: 512, minLength: 1, nullable: true, type: string}
                      tagKeys:
                        description: "The fields or columns whose values become each task's tags. Reports and the gate measure the tasks of each tag\nas a slice. In a workbook, `sheet` stands for the name of the row's sheet."
                        items: {maxLength: 512, minLength: 1, type: string}
                        maxItems: 16
                        type: array
                      testShare: {description: "The share of a file's tasks that is held out for the evaluation and the gate. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                      validationShare: {description: "The share of a file's tasks that is held out to choose RL's checkpoint. Tasks of one source group stay in the\nsame split. Default: 0.1.", maximum: 1, minimum: 0, type: number}
                      verifier: {description: "The name of the verifier that checks the tasks that name none. Default: the preset's, `choice` for\nmultiple-choice rows, `calls` for expected tool calls, or else `exact`.\nIt must be set if the file's layout calls for another.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set one of file, generator and production, or production and one of the others', rule: '!has(self.file) || !has(self.generator)'}
                    - {message: 'files takes the place of file and generator. Setting a field to null removes it, also with --set', rule: '!has(self.files) || self.files.size() == 0 || !has(self.file) && !has(self.generator)'}
                    - {message: 'folder says where files are, and none is listed', rule: '!has(self.folder) || has(self.files) && self.files.size() > 0'}
                    - {message: validationShare and testShare add up to more than 1, rule: 'self.?validationShare.orValue(0.1) + self.?testShare.orValue(0.2) <= 1.0'}
                    - {fieldPath: .options, message: are a generator's, rule: has(self.generator) || !has(self.options) || size(dyn(self.options)) == 0}
                  upstream:
                    description: The run's budget for external calls, and whether their replies are recorded or replayed.
                    properties:
                      maxCalls: {description: "The most external calls that the run may make, over all of its stages and restarts. If unset, the recipe sets no\nlimit.", maximum: 1000000000000, minimum: 0, nullable: true, type: integer}
                      maxDollars: {description: "The most dollars that the run may spend on external calls, over all of its stages and restarts. If unset, the\nrecipe sets no limit.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                      record: {description: 'The name of a recording in which the reply to each external call is saved, so that it can be replayed later.', maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      replay: {description: The name of a recording that answers all external calls. No provider is called., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set record or replay, not both', rule: '!has(self.record) || !has(self.replay)'}
                type: object
                x-kubernetes-validations:
                - {fieldPath: .tasks, message: 'Set file, generator or production, or files, or spec.environments. Only a recipe that just imports logs and fine-tunes needs no tasks', rule: 'has(self.tasks) && (has(self.tasks.file) || has(self.tasks.generator) || has(self.tasks.production)) || has(self.?tasks.files) && self.tasks.files.size() > 0 || has(self.environments) && self.environments.size() > 0 || has(self.distill) && !has(self.distill.team) && !has(self.distill.teacher) && !has(self.rl) && !has(self.evaluate)'}
                - {fieldPath: .sft, message: needs spec.model, rule: '!has(self.sft) || has(self.model)'}
                - {fieldPath: .sft, message: needs spec.distill, rule: '!has(self.sft) || has(self.distill)'}
                - {fieldPath: .rl, message: needs spec.model, rule: '!has(self.rl) || has(self.model)'}
                - {fieldPath: .evaluate, message: needs spec.model, rule: '!has(self.evaluate) || has(self.model)'}
                - {fieldPath: .promote, message: needs spec.evaluate, rule: '!has(self.promote) || has(self.evaluate)'}
                - {fieldPath: .rl.algorithm, message: 'APO trains the choice of a mode, and only the a2fm and native dialects have one. Use grpo or dapo', rule: "!has(self.rl) || self.?rl.?algorithm.orValue(\"apo\") != 'apo' || self.?agent.?dialect.orValue(\"a2fm\") in ['a2fm', 'native']"}
                - {fieldPath: .rl.algorithm, message: "APO, the default, forces the model's mode, which inside a program is the program's to decide. Use grpo or dapo", rule: "!has(self.rl) || self.?rl.?algorithm.orValue(\"apo\") != 'apo' || !has(self.?agent.program)"}
                - {fieldPath: .tasks.corpus, message: 'is never searched, because spec.agent.tools.corpus is web', rule: "!has(self.?tasks.corpus) || self.?agent.?tools.?corpus.orValue(\"\") != 'web'"}
                - {fieldPath: .promote.baseline, message: is no stage before the candidate, rule: "!has(self.promote) || !has(self.promote.baseline) || (self.promote.baseline == 'sft' ? has(self.sft) && has(self.rl) : has(self.sft) || has(self.rl))"}
                - {fieldPath: .evaluate.forcedModes, message: 'Modes can be forced only in the a2fm and native dialects, and not inside a program', rule: "!self.?evaluate.?forcedModes.orValue(false) || !has(self.?agent.program) && self.?agent.?dialect.orValue(\"a2fm\") in ['a2fm', 'native']"}
                - {fieldPath: .evaluate.split, message: 'The gate would use the test tasks all the same. To leave them unseen, set promote to null', rule: "!has(self.promote) || self.?evaluate.?split.orValue(\"test\") == 'test'"}
                - {fieldPath: .evaluate.checkpoints, message: 'names sft, and the recipe has no such stage', rule: "has(self.sft) || !has(self.?evaluate.checkpoints) || !('sft' in self.evaluate.checkpoints)"}
                - {fieldPath: .evaluate.checkpoints, message: 'names rl, and the recipe has no such stage', rule: "has(self.rl) || !has(self.?evaluate.checkpoints) || !('rl' in self.evaluate.checkpoints)"}
              resources:
                description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                properties:
                  limits:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                    maxProperties: 20
                    type: object
                  requests:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                    maxProperties: 20
                    type: object
                type: object
              retries: {description: "How many times the job is restarted after it fails, or after a pod is evicted for its use of storage or memory.\nPreemption, lost pods and suspension do not count. Default: 3.", maximum: 1000, minimum: 0, type: integer}
              run: {description: "The name of the run whose finished stages and checkpoints the job continues from. Default: the job's name.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              samplers:
                description: "The servers that sample RL's rollouts, in a pool of pods or on GPUs of the first pod. If unset, the first pod\nsamples on the device of a trainer."
                nullable: true
                properties:
                  gpusEach: {description: 'The number of GPUs for each vLLM server. With several, it uses tensor parallelism. Default: 1.', maximum: 64, minimum: 1, type: integer}
                  nodes: {description: "The number of pods that only sample, in addition to the training pods and with the same GPUs and settings. If\nunset, the samplers take GPUs of the first training pod.", maximum: 256, minimum: 1, nullable: true, type: integer}
                  replicas: {description: 'The number of vLLM servers that sample rollouts, in each pod that samples. Default: 1.', maximum: 64, minimum: 1, type: integer}
                type: object
              scratch:
                description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                nullable: true
                properties:
                  size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                  storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                required: [size]
                type: object
              secrets:
                description: The names of Secrets whose keys become environment variables in the pods.
                items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                maxItems: 20
                type: array
              sharedMemory: {description: "The size of each pod's `/dev/shm`. The part that is in use counts towards the pod's memory. Default: \"2Gi\".", pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
              stage:
                description: The stage of the recipe that this job trains.
                enum: [sft, rl]
                type: string
              startSeconds: {description: "The seconds after admission within which all pods must start. Otherwise they are removed, and the job waits\nagain. Default: 600.", maximum: 86400, minimum: 1, type: integer}
              stopSeconds: {description: 'The seconds that a pod which must stop is given to save its state. Default: 300.', maximum: 86400, minimum: 1, type: integer}
              suspend: {description: 'If true, the job saves its state and releases its GPUs. It resumes when this is false again. Default: false.', type: boolean}
              tolerations:
                description: The node taints that the pods tolerate, as in Kubernetes.
                items:
                  properties:
                    effect:
                      description: The taint effect that is tolerated. If unset, every effect is.
                      enum: [NoSchedule, PreferNoSchedule, NoExecute]
                      nullable: true
                      type: string
                    key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                    operator:
                      description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                      enum: [Equal, Exists]
                      nullable: true
                      type: string
                    tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                    value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                  type: object
                maxItems: 50
                type: array
              volumes:
                description: Volumes of files for the pods to read, such as the recipe's task file.
                items:
                  description: Files to read, such as a recipe's tasks.
                  properties:
                    claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                  type: object
                  x-kubernetes-validations:
                  - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                maxItems: 20
                type: array
            required: [stage, recipe]
            type: object
            x-kubernetes-validations:
            - {fieldPath: .samplers, message: "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on", rule: '!has(self.samplers) || has(self.samplers.nodes) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) <= (has(self.gpusPerNode) ? self.gpusPerNode : 0) && (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) < (has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0)'}
            - {fieldPath: .samplers, message: 'With nodes, replicas times gpusEach must equal gpusPerNode, or be 1 if that is 0', rule: '!has(self.samplers) || !has(self.samplers.nodes) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) == ((has(self.gpusPerNode) ? self.gpusPerNode : 0) > 0 ? (has(self.gpusPerNode) ? self.gpusPerNode : 0) : 1)'}
            - {fieldPath: .env, message: 'With rdma, set NCCL_NET as rdma.ncclNet', rule: "!has(self.rdma) || !has(self.env) || !('NCCL_NET' in self.env)"}
            - {fieldPath: .nodes, message: nodes times gpusPerNode is at most 1024, rule: '(has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0) <= 1024'}
            - {fieldPath: .queuePriorityClass, message: queuePriorityClass needs a queue, rule: has(self.queue) || !has(self.queuePriorityClass)}
            - {fieldPath: .stage, message: The recipe has no section for this stage, rule: "self.stage == 'sft' ? has(self.recipe.sft) : has(self.recipe.rl)"}
            - {fieldPath: .samplers, message: Only the stage rl has samplers, rule: self.stage == 'rl' || !has(self.samplers)}
          status:
            properties:
              attempt: {description: 'The number of the current attempt. It rises each time that the pods are taken down, for any reason. Default: 1.', type: integer}
              conditions:
                description: The standard Kubernetes conditions, which `kubectl wait` can wait for.
                items:
                  properties:
                    lastTransitionTime: {description: The time at which this condition's status last changed., format: date-time, type: string}
                    message: {description: 'The cause of the current status, in words for people.', type: string}
                    observedGeneration: {description: 'The `metadata.generation` of the resource when this condition was set. Default: 0.', type: integer}
                    reason: {description: 'The cause of the current status, as one CamelCase word for programs to match.', type: string}
                    status:
                      description: Whether the condition holds, as `True` or `False`.
                      enum: ['True', 'False']
                      type: string
                    type: {description: 'The name of the condition, such as `Ready` or `Failed`.', type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              failures: {description: 'The number of failed attempts that count against `retries`. Default: 0.', type: integer}
              gpus: {description: 'The number of GPUs that the job asks for, over all of its pods. Default: 0.', type: integer}
              headline: {description: 'A one-line summary of the result, once the stage has finished.', type: string}
              metrics:
                additionalProperties: {type: number}
                description: The latest values of a few training metrics. `afm metrics` shows all of them.
                type: object
              metricsCursor: {description: "The position up to which the operator has read the run's metrics. Default: 0.", type: integer}
              missedStarts: {description: 'The number of consecutive attempts whose pods did not all start within `startSeconds`. Default: 0.', type: integer}
              observedGeneration: {description: 'The `metadata.generation` of the spec that this status describes. Default: 0.', type: integer}
              phase: {description: 'The state of the resource in one word, as `kubectl get` shows it.', type: string}
              ranks: {description: 'The number of training processes that the job runs. Default: 0.', type: integer}
              retryAt: {description: The earliest time at which the next attempt may start., format: date-time, nullable: true, type: string}
              revision: {description: 'A digest of the spec that this status describes, without `suspend` and `priority`.', type: string}
              runningSamplerPods: {description: "The number of the sampler pool's pods that are running. Default: 0.", type: integer}
              samplerPods: {description: "The number of pods in the job's sampler pool. Default: 0.", type: integer}
              specChanges: {description: 'The number of times that a change of the spec has started the job again. Default: 0.', type: integer}
              step: {description: 'The number of the latest training step that has finished. Default: 0.', type: integer}
              stepAt: {description: The time at which the latest training step was recorded., format: date-time, nullable: true, type: string}
              totalSteps: {description: 'The number of steps that the stage will take in all. Default: 0.', type: integer}
            type: object
        required: [spec]
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations: {helm.sh/resource-policy: keep}
  name: agentmodels.afm.dev
spec:
  group: afm.dev
  names:
    categories: [afm]
    kind: AgentModel
    plural: agentmodels
    shortNames: [am]
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - {jsonPath: .status.phase, name: Phase, priority: 0, type: string}
    - {jsonPath: .spec.model, name: Model, priority: 0, type: string}
    - {jsonPath: .status.version, name: Version, priority: 0, type: integer}
    - {jsonPath: .status.readyReplicas, name: Ready, priority: 0, type: integer}
    - {jsonPath: .status.canary.version, name: Canary, priority: 0, type: integer}
    - {jsonPath: .status.canary.weight, name: Weight, priority: 0, type: integer}
    - {jsonPath: .status.address, name: Address, priority: 1, type: string}
    - {jsonPath: '.status.conditions[?(@.type=="Ready")].message', name: Message, priority: 1, type: string}
    - {jsonPath: .metadata.creationTimestamp, name: Age, priority: 0, type: date}
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: A served model that follows an alias of the registry.
        properties:
          metadata:
            properties:
              name: {maxLength: 63, pattern: '^[a-z]([a-z0-9-]*[a-z0-9])?$', type: string}
            type: object
          spec:
            description: A served model that follows an alias of the registry.
            properties:
              agents:
                description: The settings of the agent pods, which receive the requests and run the episodes.
                properties:
                  annotations:
                    additionalProperties: {maxLength: 8192, type: string}
                    description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                    maxProperties: 20
                    type: object
                  autoscaling:
                    description: Lets the number of pods follow the load. If unset, it stays at `replicas`.
                    nullable: true
                    properties:
                      maxReplicas: {description: The most replicas that the autoscaler may run., maximum: 1000, minimum: 1, type: integer}
                      metric: {description: "The metric to scale on: `cpu`, or the name of a pod metric in the cluster's custom metrics API. Default: \"cpu\".", maxLength: 512, type: string}
                      target: {description: "The mean value per pod that the autoscaler aims for. For `cpu`, it is a percentage of the pod's CPU request. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                    required: [maxReplicas]
                    type: object
                  env:
                    additionalProperties: {maxLength: 32768, type: string}
                    description: Environment variables for the pods. Put secret values in `secrets` instead.
                    maxProperties: 100
                    type: object
                  nodeSelector:
                    additionalProperties: {maxLength: 512, type: string}
                    description: The labels that a node must have for the pods to run on it.
                    maxProperties: 50
                    type: object
                  replicas: {description: 'The number of pods to run. With `autoscaling`, it is the minimum. Default: 1.', maximum: 1000, minimum: 1, type: integer}
                  resources:
                    description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                    properties:
                      limits:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                        maxProperties: 20
                        type: object
                      requests:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                        maxProperties: 20
                        type: object
                    type: object
                  scratch:
                    description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                    nullable: true
                    properties:
                      size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                      storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    required: [size]
                    type: object
                  secrets:
                    description: The names of Secrets whose keys become environment variables in the pods.
                    items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    maxItems: 20
                    type: array
                  stopSeconds: {description: 'The most seconds that a stopping pod waits for its running calls to finish. Default: 1200.', maximum: 3600, minimum: 0, type: integer}
                  tolerations:
                    description: The node taints that the pods tolerate, as in Kubernetes.
                    items:
                      properties:
                        effect:
                          description: The taint effect that is tolerated. If unset, every effect is.
                          enum: [NoSchedule, PreferNoSchedule, NoExecute]
                          nullable: true
                          type: string
                        key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                        operator:
                          description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                          enum: [Equal, Exists]
                          nullable: true
                          type: string
                        tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                        value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                      type: object
                    maxItems: 50
                    type: array
                  volumes:
                    description: Volumes of files for the pods to read, such as the recipe's task file.
                    items:
                      description: Files to read, such as a recipe's tasks.
                      properties:
                        claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                      type: object
                      x-kubernetes-validations:
                      - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                    maxItems: 20
                    type: array
                type: object
                x-kubernetes-validations:
                - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
              alias: {description: 'The registry alias to follow: the version that it points to is served. It cannot be changed later. Default: "production".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              annotations:
                additionalProperties: {maxLength: 8192, type: string}
                description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                maxProperties: 20
                type: object
              autoscaling:
                description: Lets the number of pods follow the load. If unset, it stays at `replicas`.
                nullable: true
                properties:
                  maxReplicas: {description: The most replicas that the autoscaler may run., maximum: 1000, minimum: 1, type: integer}
                  metric: {description: "The metric to scale on: `cpu`, or the name of a pod metric in the cluster's custom metrics API. Default: \"cpu\".", maxLength: 512, type: string}
                  target: {description: "The mean value per pod that the autoscaler aims for. For `cpu`, it is a percentage of the pod's CPU request. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                required: [maxReplicas]
                type: object
              canary:
                description: A second version that receives a share of the requests. A Promotion sets and removes this field.
                nullable: true
                properties:
                  promotion: {description: The name of the Promotion that started this canary., maxLength: 512, type: string}
                  surge: {description: "Whether the canary gets additional pods. If false, its pods replace some of the current version's. Default: true.", type: boolean}
                  version: {description: The number of the registered version that runs as the canary., maximum: 2147483647, minimum: 1, type: integer}
                  weight: {description: The percentage of requests that the canary version should receive., maximum: 100, minimum: 0, type: integer}
                  window: {description: "The label under which both versions' requests are counted, so that each canary step is measured separately.", maxLength: 512, type: string}
                required: [version, weight]
                type: object
              drainSeconds: {description: "The seconds that a version's pods stay after it stops receiving requests, so that running episodes can finish. Default: 60.", maximum: 3600, minimum: 0, type: integer}
              env:
                additionalProperties: {maxLength: 32768, type: string}
                description: Environment variables for the pods. Put secret values in `secrets` instead.
                maxProperties: 100
                type: object
              gpus: {description: "The number of GPUs for each replica. With 1 or more, vLLM runs the model across them. With 0, the embedded engine\nruns it on CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
              model: {description: The name of the model in the registry. It cannot be changed later., maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              nodeSelector:
                additionalProperties: {maxLength: 512, type: string}
                description: The labels that a node must have for the pods to run on it.
                maxProperties: 50
                type: object
              project: {description: 'The project that the model belongs to. It cannot be changed later. Default: "default".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              replicas: {description: 'The number of pods to run. With `autoscaling`, it is the minimum. Default: 1.', maximum: 1000, minimum: 1, type: integer}
              resources:
                description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                properties:
                  limits:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                    maxProperties: 20
                    type: object
                  requests:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                    maxProperties: 20
                    type: object
                type: object
              scratch:
                description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                nullable: true
                properties:
                  size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                  storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                required: [size]
                type: object
              secrets:
                description: The names of Secrets whose keys become environment variables in the pods.
                items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                maxItems: 20
                type: array
              startSeconds: {description: 'The seconds that a pod is given to download and load the checkpoint, and to answer a test question. Default: 1800.', maximum: 3500, minimum: 10, type: integer}
              stopSeconds: {description: 'The most seconds that a stopping pod waits for its running calls to finish. Default: 1200.', maximum: 3600, minimum: 0, type: integer}
              surge: {description: 'Whether new pods may start while all the old ones still run. Set it to false if there is no spare GPU. Default: true.', type: boolean}
              tolerations:
                description: The node taints that the pods tolerate, as in Kubernetes.
                items:
                  properties:
                    effect:
                      description: The taint effect that is tolerated. If unset, every effect is.
                      enum: [NoSchedule, PreferNoSchedule, NoExecute]
                      nullable: true
                      type: string
                    key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                    operator:
                      description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                      enum: [Equal, Exists]
                      nullable: true
                      type: string
                    tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                    value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                  type: object
                maxItems: 50
                type: array
              vllmArguments:
                description: Additional command-line arguments for vLLM, with one word in each entry.
                items: {maxLength: 512, type: string}
                maxItems: 100
                type: array
              volumes:
                description: Volumes of files for the pods to read, such as the recipe's task file.
                items:
                  description: Files to read, such as a recipe's tasks.
                  properties:
                    claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                  type: object
                  x-kubernetes-validations:
                  - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                maxItems: 20
                type: array
            required: [model]
            type: object
            x-kubernetes-validations:
            - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
            - {fieldPath: .project, message: 'cannot be changed: make another AgentModel', rule: "(has(self.project) ? self.project : 'default') == (has(oldSelf.project) ? oldSelf.project : 'default')"}
            - {fieldPath: .model, message: 'cannot be changed: make another AgentModel', rule: "(has(self.model) ? self.model : '') == (has(oldSelf.model) ? oldSelf.model : '')"}
            - {fieldPath: .alias, message: 'cannot be changed: make another AgentModel', rule: "(has(self.alias) ? self.alias : 'production') == (has(oldSelf.alias) ? oldSelf.alias : 'production')"}
          status:
            properties:
              address: {description: The HOST:PORT at which to call `afm.v1.AgentService`., nullable: true, type: string}
              aliasVersion: {description: The version that the alias points to. It becomes the main version when its pods are ready., nullable: true, type: integer}
              canary:
                description: The state of the canary version, while there is one.
                nullable: true
                properties:
                  ready: {description: 'Whether requests are being split as `spec.canary` asks. Default: false.', type: boolean}
                  trouble: {description: "The reason why the canary's pods do not start, or why its version cannot be served.", type: string}
                  version: {description: The number of the registered version that runs as the canary., type: integer}
                  weight: {description: 'The percentage of requests that the canary version receives now. Default: 0.', type: integer}
                  window: {description: The label under which requests are being counted now., type: string}
                required: [version]
                type: object
              conditions:
                description: The standard Kubernetes conditions, which `kubectl wait` can wait for.
                items:
                  properties:
                    lastTransitionTime: {description: The time at which this condition's status last changed., format: date-time, type: string}
                    message: {description: 'The cause of the current status, in words for people.', type: string}
                    observedGeneration: {description: 'The `metadata.generation` of the resource when this condition was set. Default: 0.', type: integer}
                    reason: {description: 'The cause of the current status, as one CamelCase word for programs to match.', type: string}
                    status:
                      description: Whether the condition holds, as `True` or `False`.
                      enum: ['True', 'False']
                      type: string
                    type: {description: 'The name of the condition, such as `Ready` or `Failed`.', type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              lending: {description: "Whether a canary with `surge: false` has taken pods from the main version, and they are not yet all back with one\nversion. Default: false.", type: boolean}
              observedGeneration: {description: 'The `metadata.generation` of the spec that this status describes. Default: 0.', type: integer}
              phase: {description: 'The state of the resource in one word, as `kubectl get` shows it.', type: string}
              readyReplicas: {description: The number of the main version's model pods that are ready., nullable: true, type: integer}
              replicas: {description: The number of model pods that the main version has when it lends none to a canary., nullable: true, type: integer}
              version: {description: "The main version, which answers all requests except a canary's share.", nullable: true, type: integer}
              versions:
                description: The state of each version that has pods.
                items:
                  properties:
                    drainingSince: {description: The time at which this version stopped receiving new requests., format: date-time, nullable: true, type: string}
                    readyReplicas: {description: "The number of this version's model pods that are ready. Default: 0.", type: integer}
                    replicas: {description: 'The number of model pods that this version should have. Default: 0.', type: integer}
                    role:
                      description: "What the version's pods are for: `main` serves, `canary` takes a share of the requests, `next` is starting in\norder to take over, and `draining` finishes its last episodes."
                      enum: [main, canary, next, draining]
                      type: string
                    version: {description: The number of the version in the registry., type: integer}
                  required: [version, role]
                  type: object
                type: array
            type: object
        required: [spec]
        type: object
    served: true
    storage: true
    subresources:
      status: {}
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata:
  annotations: {helm.sh/resource-policy: keep}
  name: promotions.afm.dev
spec:
  group: afm.dev
  names:
    categories: [afm]
    kind: Promotion
    plural: promotions
    shortNames: [promo]
  scope: Namespaced
  versions:
  - additionalPrinterColumns:
    - {jsonPath: .status.phase, name: Phase, priority: 0, type: string}
    - {jsonPath: .spec.candidate, name: Candidate, priority: 0, type: string}
    - {jsonPath: .status.against, name: Against, priority: 0, type: string}
    - {jsonPath: .status.wantedWeight, name: Wanted%, priority: 0, type: integer}
    - {jsonPath: .status.observedWeight, name: Observed%, priority: 0, type: number}
    - {jsonPath: .status.decision, name: Decision, priority: 0, type: string}
    - {jsonPath: .status.reason, name: Reason, priority: 0, type: string}
    - {jsonPath: .spec.agentModel, name: AgentModel, priority: 1, type: string}
    - {jsonPath: .metadata.creationTimestamp, name: Age, priority: 0, type: date}
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: 'A request to release a version: it goes through the gate and the canary steps, and then the alias moves.'
        properties:
          metadata:
            properties:
              name: {maxLength: 63, type: string}
            type: object
          spec:
            description: 'A request to release a version: it goes through the gate and the canary steps, and then the alias moves.'
            properties:
              action:
                description: "A person's decision. `approve` lets a waiting Promotion go on. `reject` and `abort` end it at any time before the\nalias moves."
                enum: [approve, reject, abort]
                nullable: true
                type: string
              agentModel: {description: 'The name of the AgentModel whose traffic the candidate takes over. It gives the project, model and alias.', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              candidate: {description: 'The registered version to promote, as NAME:VERSION.', maxLength: 73, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?:[1-9][0-9]{0,8}$', type: string}
              gate:
                description: "Changes to the gate's limits for this Promotion only. A field that is unset stays as in the run's `promote`\nsection."
                properties:
                  baseline:
                    description: The checkpoint that the candidate is compared with while no version has the alias.
                    enum: [base, sft]
                    nullable: true
                    type: string
                  floor: {description: 'The lowest accuracy, from 0 to 1, that the candidate may have.', maximum: 1, minimum: 0, nullable: true, type: number}
                  floorBySlice:
                    additionalProperties: {maximum: 1, minimum: 0, type: number}
                    description: "The lowest accuracy, from 0 to 1, on single slices, by their tag. Slices that are not named here keep the floors\nthat the run gives them."
                    maxProperties: 100
                    nullable: true
                    type: object
                  margin: {description: The loss of accuracy against the incumbent that the gate tolerates. 0.02 is two percentage points., maximum: 1, minimum: 0, nullable: true, type: number}
                  maxCostOfPass: {description: The most dollars that the candidate may spend per correct answer., exclusiveMinimum: true, minimum: 0, nullable: true, type: number}
                  minFormatRate: {description: The lowest share of the candidate's episodes that must follow the dialect's format., maximum: 1, minimum: 0, nullable: true, type: number}
                  minTasks: {description: 'The fewest scored test tasks on which the gate decides. With fewer, it is inconclusive.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                  sliceFloor: {description: "The lowest accuracy, from 0 to 1, that the candidate may have on any slice, which is the test tasks that share a\ntag.", maximum: 1, minimum: 0, nullable: true, type: number}
                type: object
              limits:
                description: How much worse than the incumbent the candidate may be in a canary step before the traffic goes back.
                properties:
                  costRatio: {description: "The highest allowed ratio of the candidate's mean cost per answer to the incumbent's. Default: 1.25.", exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                  errorRateIncrease: {description: "The most by which the candidate's error rate may exceed the incumbent's. 0.02 is two percentage points. Default: 0.02.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  formatRateDrop: {description: "The most by which the candidate's share of well-formed answers may be below the incumbent's. 0.05 is five\npercentage points. Default: 0.05.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  latencyPercentile: {description: "The percentile at which the two versions' latencies are compared. Default: 95.", maximum: 99, minimum: 50, type: integer}
                  latencyRatio: {description: "The highest allowed ratio of the candidate's latency to the incumbent's, at `latencyPercentile`. Default: 1.5.", exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                type: object
              needsApproval: {description: 'If true, a candidate that passes the gate waits until someone sets `action: approve` on the Promotion. Default: false.', type: boolean}
              note: {description: 'Free text that is recorded with the action, such as who took it and why.', maxLength: 512, type: string}
              pod:
                description: The pod settings of the Job that runs the gate.
                properties:
                  annotations:
                    additionalProperties: {maxLength: 8192, type: string}
                    description: Kubernetes annotations for the pods, such as one that attaches a second network. The chart must allow each.
                    maxProperties: 20
                    type: object
                  env:
                    additionalProperties: {maxLength: 32768, type: string}
                    description: Environment variables for the pods. Put secret values in `secrets` instead.
                    maxProperties: 100
                    type: object
                  nodeSelector:
                    additionalProperties: {maxLength: 512, type: string}
                    description: The labels that a node must have for the pods to run on it.
                    maxProperties: 50
                    type: object
                  resources:
                    description: The CPU, memory and devices, such as RDMA adapters, of each pod. GPUs are set by a field of their own.
                    properties:
                      limits:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        description: 'The most resources that each pod may use, as in Kubernetes, such as `{memory: 8Gi}`.'
                        maxProperties: 20
                        type: object
                      requests:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        description: 'The resources reserved for each pod, as in Kubernetes, such as `{cpu: 2, memory: 4Gi}`.'
                        maxProperties: 20
                        type: object
                    type: object
                  scratch:
                    description: The writable disk of each pod. If unset, pods write to the node's disk, with no room reserved.
                    nullable: true
                    properties:
                      size: {description: 'The room that each pod needs, in bytes or as in Kubernetes, such as `500Gi`.', pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                      storageClass: {description: "The StorageClass of a volume that is made for each pod, which the chart must allow. If unset, the room is\nreserved on the node's own disk, and a pod that uses more is evicted.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    required: [size]
                    type: object
                  secrets:
                    description: The names of Secrets whose keys become environment variables in the pods.
                    items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    maxItems: 20
                    type: array
                  tolerations:
                    description: The node taints that the pods tolerate, as in Kubernetes.
                    items:
                      properties:
                        effect:
                          description: The taint effect that is tolerated. If unset, every effect is.
                          enum: [NoSchedule, PreferNoSchedule, NoExecute]
                          nullable: true
                          type: string
                        key: {description: The key of the node taint that is tolerated., maxLength: 512, nullable: true, type: string}
                        operator:
                          description: Whether the taint must have the given `value` (`Equal`), or only the given key (`Exists`).
                          enum: [Equal, Exists]
                          nullable: true
                          type: string
                        tolerationSeconds: {description: The seconds that the pod may stay on a node after a `NoExecute` taint appears., nullable: true, type: integer}
                        value: {description: 'The value that the taint must have, when the operator is `Equal`.', maxLength: 512, nullable: true, type: string}
                      type: object
                    maxItems: 50
                    type: array
                  volumes:
                    description: Volumes of files for the pods to read, such as the recipe's task file.
                    items:
                      description: Files to read, such as a recipe's tasks.
                      properties:
                        claim: {description: The name of a PersistentVolumeClaim to mount. Set this or `configMap`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        configMap: {description: The name of a ConfigMap to mount. Set this or `claim`., maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        mountPath: {description: "The folder at which the volume is mounted. A recipe's relative paths are resolved from `/data`. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                      type: object
                      x-kubernetes-validations:
                      - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                    maxItems: 20
                    type: array
                type: object
              readySeconds: {description: "The most seconds to wait for the candidate's pods to start and a step's traffic split to take effect. Default: 1800.", maximum: 2592000, minimum: 0, type: integer}
              run: {description: 'The run whose test tasks and `promote` section the gate uses. Default: the run that made the candidate.', maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              steps:
                description: "The canary steps, which give the candidate a share of live traffic. With no steps, or no incumbent, the alias\nmoves as soon as the gate is passed."
                items:
                  properties:
                    minRequests: {description: 'The fewest requests that the candidate must receive before the step can pass. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                    patienceSeconds: {description: 'The earlier name of `timeoutSeconds`, which still works.', maximum: 2592000, minimum: 0, type: integer}
                    seconds: {description: 'The minimum length of the step in seconds. It ends sooner only if the candidate is clearly worse. Default: 300.', maximum: 2592000, minimum: 0, type: integer}
                    timeoutSeconds: {description: "The seconds that the step may wait for enough traffic after `seconds` has passed. It then ends as\ninconclusive. Its earlier name, `patienceSeconds`, still works. Default: 3600.", maximum: 2592000, minimum: 0, type: integer}
                    weight: {description: The percentage of requests that the candidate receives during this step., maximum: 100, minimum: 1, type: integer}
                  required: [weight]
                  type: object
                  x-kubernetes-validations:
                  - {message: 'timeoutSeconds and patienceSeconds are two names of one setting, and their values differ. Set only timeoutSeconds', rule: '!has(self.timeoutSeconds) || !has(self.patienceSeconds) || self.timeoutSeconds == self.patienceSeconds'}
                maxItems: 20
                type: array
              surge: {description: "Whether the candidate gets additional replicas. Set it to false if there is no spare GPU, and they are taken from\nthe incumbent's. Default: true.", type: boolean}
            required: [agentModel, candidate]
            type: object
            x-kubernetes-validations:
            - {fieldPath: .needsApproval, message: 'Only action and note can change: make another Promotion', rule: 'has(self.needsApproval) ? has(oldSelf.needsApproval) && self.needsApproval == oldSelf.needsApproval : !has(oldSelf.needsApproval)'}
            - {fieldPath: .steps, message: 'Only action and note can change: make another Promotion', rule: 'has(self.steps) ? has(oldSelf.steps) && self.steps == oldSelf.steps : !has(oldSelf.steps)'}
            - {fieldPath: .limits, message: 'Only action and note can change: make another Promotion', rule: 'has(self.limits) ? has(oldSelf.limits) && self.limits == oldSelf.limits : !has(oldSelf.limits)'}
            - {fieldPath: .surge, message: 'Only action and note can change: make another Promotion', rule: 'has(self.surge) ? has(oldSelf.surge) && self.surge == oldSelf.surge : !has(oldSelf.surge)'}
            - {fieldPath: .readySeconds, message: 'Only action and note can change: make another Promotion', rule: 'has(self.readySeconds) ? has(oldSelf.readySeconds) && self.readySeconds == oldSelf.readySeconds : !has(oldSelf.readySeconds)'}
            - {fieldPath: .agentModel, message: 'Only action and note can change: make another Promotion', rule: 'has(self.agentModel) ? has(oldSelf.agentModel) && self.agentModel == oldSelf.agentModel : !has(oldSelf.agentModel)'}
            - {fieldPath: .candidate, message: 'Only action and note can change: make another Promotion', rule: 'has(self.candidate) ? has(oldSelf.candidate) && self.candidate == oldSelf.candidate : !has(oldSelf.candidate)'}
            - {fieldPath: .run, message: 'Only action and note can change: make another Promotion', rule: 'has(self.run) ? has(oldSelf.run) && self.run == oldSelf.run : !has(oldSelf.run)'}
            - {fieldPath: .gate, message: 'Only action and note can change: make another Promotion', rule: 'has(self.gate) ? has(oldSelf.gate) && self.gate == oldSelf.gate : !has(oldSelf.gate)'}
            - {fieldPath: .pod, message: 'Only action and note can change: make another Promotion', rule: 'has(self.pod) ? has(oldSelf.pod) && self.pod == oldSelf.pod : !has(oldSelf.pod)'}
            - {fieldPath: .action, message: An action cannot be taken back, rule: "!has(oldSelf.action) || has(self.action) && oldSelf.action in [self.action, 'approve']"}
          status:
            properties:
              against: {description: The incumbent version or the baseline that the gate compared the candidate with., nullable: true, type: string}
              alias: {description: The registry alias that moves to the candidate if it passes., nullable: true, type: string}
              conditions:
                description: The standard Kubernetes conditions, which `kubectl wait` can wait for.
                items:
                  properties:
                    lastTransitionTime: {description: The time at which this condition's status last changed., format: date-time, type: string}
                    message: {description: 'The cause of the current status, in words for people.', type: string}
                    observedGeneration: {description: 'The `metadata.generation` of the resource when this condition was set. Default: 0.', type: integer}
                    reason: {description: 'The cause of the current status, as one CamelCase word for programs to match.', type: string}
                    status:
                      description: Whether the condition holds, as `True` or `False`.
                      enum: ['True', 'False']
                      type: string
                    type: {description: 'The name of the condition, such as `Ready` or `Failed`.', type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              decision:
                description: The final decision on the candidate, once the Promotion has ended.
                enum: [pass, fail, inconclusive]
                nullable: true
                type: string
              evidence: {description: The id of the artifact that holds the gate's evidence., nullable: true, type: string}
              gateAttempt: {description: The number of the current attempt to run the gate's Job., nullable: true, type: integer}
              gateRetryAt: {description: The earliest time at which the gate's Job is tried again., format: date-time, nullable: true, type: string}
              observedGeneration: {description: 'The `metadata.generation` of the spec that this status describes. Default: 0.', type: integer}
              observedWeight: {description: The percentage of requests that the candidate really received in the latest step., nullable: true, type: number}
              phase: {description: 'The state of the resource in one word, as `kubectl get` shows it.', type: string}
              project: {description: 'The project of the AgentModel, recorded when this Promotion stopped waiting and began.', nullable: true, type: string}
              reason:
                description: The cause of the Promotion's end, as one word for programs to match.
                enum: [Promoted, GateFailed, RolledBack, Rejected, Aborted, GateInconclusive, CanaryInconclusive, AliasMoved, AgentModelChanged, Deleted, GateError, InvalidInput]
                nullable: true
                type: string
              reasons:
                description: The reasons for the decision, in words.
                items: {type: string}
                type: array
              steps:
                description: The measurements and outcome of each canary step so far.
                items:
                  properties:
                    asked: {description: The time at which the operator asked for this step's traffic split., format: date-time, type: string}
                    candidate:
                      description: The measurements of the candidate's traffic in this step.
                      nullable: true
                      properties:
                        errorRate: {description: 'The share of requests, from 0 to 1, that ended in an error.', nullable: true, type: number}
                        formatRate: {description: "The share of replies, from 0 to 1, that followed the dialect's format.", nullable: true, type: number}
                        latencySeconds: {description: 'The latency of replies in seconds, at the percentile that `limits.latencyPercentile` names.', nullable: true, type: number}
                        meanCost: {description: 'The mean cost of one reply, in dollars.', nullable: true, type: number}
                        requests: {description: The number of requests that the version received in this step., type: integer}
                      required: [requests]
                      type: object
                    decision:
                      description: The outcome of this step, once it has ended.
                      enum: [pass, fail, inconclusive]
                      nullable: true
                      type: string
                    incumbent:
                      description: "The measurements of the incumbent's traffic. At a weight of 100, they come from the last step in which it\nserved."
                      nullable: true
                      properties:
                        errorRate: {description: 'The share of requests, from 0 to 1, that ended in an error.', nullable: true, type: number}
                        formatRate: {description: "The share of replies, from 0 to 1, that followed the dialect's format.", nullable: true, type: number}
                        latencySeconds: {description: 'The latency of replies in seconds, at the percentile that `limits.latencyPercentile` names.', nullable: true, type: number}
                        meanCost: {description: 'The mean cost of one reply, in dollars.', nullable: true, type: number}
                        requests: {description: The number of requests that the version received in this step., type: integer}
                      required: [requests]
                      type: object
                    observedWeight: {description: The percentage of this step's requests that the candidate really received., nullable: true, type: number}
                    reasons:
                      description: The reasons for this step's decision, in words.
                      items: {type: string}
                      type: array
                    started: {description: The time at which the traffic split was seen to be in effect., format: date-time, nullable: true, type: string}
                    wantedWeight: {description: "The percentage of requests that this step asks for the candidate. A step at 0 measures the incumbent before it is\nreplaced.", type: integer}
                  required: [wantedWeight, asked]
                  type: object
                type: array
              wantedWeight: {description: The percentage of requests that the latest step asks for the candidate., nullable: true, type: integer}
            type: object
        required: [spec]
        type: object
    served: true
    storage: true
    subresources:
      status: {}
