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
                description: The habits that the run's checkpoints will carry.
                properties:
                  dialect:
                    description: 'The format in which the model plans, calls tools and answers. It sets the defaults below. Default: "a2fm".'
                    enum: [a2fm, web, mhqa, code]
                    type: string
                  instructions: {description: "The text before each question. Default: the dialect's own, which describe the offered tools.", maxLength: 1000000, nullable: true, type: string}
                  instructionsFile: {description: 'The same, from a file.', nullable: true, type: string}
                  limits:
                    properties:
                      contextLength: {description: 'All tokens in one episode. Default: 8192.', maximum: 1048576, minimum: 16, type: integer}
                      errors: {description: 'Turns in which no call could be run. Default: 10.', maximum: 1000, minimum: 1, type: integer}
                      outputTokens: {description: 'Sampled tokens in one episode. Default: 8192.', maximum: 1048576, minimum: 1, type: integer}
                      seconds: {description: "Seconds that the model's code may run in one episode. A service that is silent for as long is an outage. Default: 1200.", exclusiveMinimum: true, maximum: 3000, minimum: 0, type: number}
                      steps: {description: 'Turns of the model in one episode. Default: 60.', maximum: 1000, minimum: 1, type: integer}
                      turnTokens: {description: Sampled tokens in one turn., maximum: 1048576, minimum: 1, nullable: true, type: integer}
                    type: object
                  rationales:
                    description: "The sentence that opens each mode. Default: the dialect's own."
                    properties:
                      agentic: {maxLength: 512, type: string}
                      instant: {maxLength: 512, type: string}
                      reasoning: {maxLength: 512, type: string}
                    type: object
                  sampling:
                    properties:
                      frequencyPenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                      presencePenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                      temperature: {description: '0 is greedy. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                      topP: {description: 'Only the likeliest tokens, up to this much probability, are drawn from. Default: 1.0.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                    type: object
                  tools:
                    properties:
                      corpus: {description: "A name, an artifact's id, or `web`. Default: \"default\".", maxLength: 64, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      offered:
                        description: Built-in tools and your own.
                        items: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_.-]*$', type: string}
                        maxItems: 64
                        type: array
                      pageCharacters: {description: 'What a crawl or a tool of your own shows. Default: 4000.', maximum: 200000, minimum: 1, type: integer}
                      searchResults: {description: 'The hits that a search shows. Default: 5.', maximum: 100, minimum: 1, type: integer}
                      snippetCharacters: {description: 'Of each hit. Default: 400.', maximum: 20000, minimum: 1, type: integer}
                    type: object
                type: object
                x-kubernetes-validations:
                - {message: 'Set instructions or instructionsFile, not both', rule: '!has(self.instructions) || !has(self.instructionsFile)'}
              cluster:
                description: Where and when the stages run. `afm run` leaves it aside.
                properties:
                  pod:
                    description: Of the stages that do not train. Training pods also get its secrets, env and volumes.
                    properties:
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Variables that are not secret.
                        maxProperties: 100
                        type: object
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        maxProperties: 50
                        type: object
                      resources:
                        description: Of each pod, GPUs aside.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                        type: object
                      secrets:
                        description: Secrets whose keys become variables.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      tolerations:
                        items:
                          properties:
                            effect:
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {maxLength: 512, nullable: true, type: string}
                            operator:
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {nullable: true, type: integer}
                            value: {maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      volumes:
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                  rl:
                    description: A TrainingJob's fields. They replace the stage's `workers`.
                    properties:
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Variables that are not secret.
                        maxProperties: 100
                        type: object
                      gpusPerNode: {description: "Each is one rank's, unless a sampler takes it. With none, each pod is one rank on its CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        maxProperties: 50
                        type: object
                      nodes: {description: 'Pods. Several form one Ray cluster. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                      priority: {description: "Higher goes first in the operator's queue. Default: 0.", maximum: 1000000, minimum: -1000000, type: integer}
                      priorityClassName: {description: "Kubernetes' own priority, by which its scheduler preempts pods.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queue: {description: "A LocalQueue of Kueue, which then admits the job in the operator's place.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queuePriorityClass: {description: A WorkloadPriorityClass of Kueue., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      resources:
                        description: Of each pod, GPUs aside.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                        type: object
                      retries: {description: "After failures of the job's own. Preemption, lost pods and suspension do not count. Default: 3.", maximum: 1000, minimum: 0, type: integer}
                      samplers:
                        description: 'For RL: vLLM on GPUs of the first pod. Unset, the embedded engine samples there, beside the trainer.'
                        nullable: true
                        properties:
                          gpusEach: {description: 'With several, a server splits each matrix among them. Default: 1.', maximum: 64, minimum: 1, type: integer}
                          replicas: {description: 'vLLM servers. Default: 1.', maximum: 64, minimum: 1, type: integer}
                        type: object
                      secrets:
                        description: Secrets whose keys become variables.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      sharedMemory: {description: "The size of /dev/shm. What is used of it counts as the pod's memory. Default: \"2Gi\".", pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                      startSeconds: {description: 'If the pods have not all started this long after admission, they are taken down and the job waits again. Default: 600.', maximum: 86400, minimum: 1, type: integer}
                      stopSeconds: {description: 'What a pod that must stop has to finish its step and save. Default: 300.', maximum: 86400, minimum: 1, type: integer}
                      tolerations:
                        items:
                          properties:
                            effect:
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {maxLength: 512, nullable: true, type: string}
                            operator:
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {nullable: true, type: integer}
                            value: {maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      volumes:
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .samplers, message: "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on", rule: '!has(self.samplers) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) <= (has(self.gpusPerNode) ? self.gpusPerNode : 0) && (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) < (has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0)'}
                    - {fieldPath: .nodes, message: nodes times gpusPerNode is at most 1024, rule: '(has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0) <= 1024'}
                    - {fieldPath: .queuePriorityClass, message: queuePriorityClass needs a queue, rule: has(self.queue) || !has(self.queuePriorityClass)}
                  rollout:
                    description: A Promotion's steps, limits and approval.
                    properties:
                      limits:
                        description: How much worse than the incumbent the candidate may be.
                        properties:
                          costRatio: {description: 'Of the mean cost of an answer. Default: 1.25.', exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                          errorRateIncrease: {description: 'Default: 0.02.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                          formatRateDrop: {description: 'Default: 0.05.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                          latencyPercentile: {description: 'Default: 95.', maximum: 99, minimum: 50, type: integer}
                          latencyRatio: {description: 'Default: 1.5.', exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                        type: object
                      needsApproval: {description: 'Whether a passed gate waits for `action: approve`. Default: false.', type: boolean}
                      readySeconds: {description: "How long a step's split may take to come into force. Default: 1800.", maximum: 2592000, minimum: 0, type: integer}
                      steps:
                        description: With none, or with no incumbent, a passed gate moves the alias.
                        items:
                          properties:
                            minRequests: {description: 'The fewest that the candidate must have been sent. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                            patienceSeconds: {description: 'How much longer the step may wait for enough traffic. Then it is inconclusive. Default: 3600.', maximum: 2592000, minimum: 0, type: integer}
                            seconds: {description: 'The least that the step lasts, unless the candidate does clear harm. Default: 300.', maximum: 2592000, minimum: 0, type: integer}
                            weight: {description: "The candidate's share of the requests, in percent.", maximum: 100, minimum: 1, type: integer}
                          required: [weight]
                          type: object
                        maxItems: 20
                        type: array
                      surge: {description: "False where there is no spare GPU: the candidate's replicas are taken from the incumbent's. Default: true.", type: boolean}
                    type: object
                  schedule: {description: 'Five cron fields. Unset, the pipeline runs once for each change.', maxLength: 200, nullable: true, pattern: '^[0-9A-Za-z*/,#-]+( +[0-9A-Za-z*/,#-]+){4}$', type: string}
                  serving:
                    description: An AgentModel's fields.
                    properties:
                      agents:
                        description: The pods that take the requests and run the episodes.
                        properties:
                          autoscaling:
                            nullable: true
                            properties:
                              maxReplicas: {maximum: 1000, minimum: 1, type: integer}
                              metric: {description: "`cpu`, or the name of a pod metric that the cluster's custom metrics API has. Default: \"cpu\".", maxLength: 512, type: string}
                              target: {description: "The mean to keep: for `cpu` a percentage of the request, and else the metric's value. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                            required: [maxReplicas]
                            type: object
                          env:
                            additionalProperties: {maxLength: 32768, type: string}
                            description: Variables that are not secret.
                            maxProperties: 100
                            type: object
                          nodeSelector:
                            additionalProperties: {maxLength: 512, type: string}
                            maxProperties: 50
                            type: object
                          replicas: {description: 'With autoscaling, the least. Default: 1.', maximum: 1000, minimum: 1, type: integer}
                          resources:
                            description: Of each pod, GPUs aside.
                            properties:
                              limits:
                                additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                                maxProperties: 20
                                type: object
                              requests:
                                additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                                maxProperties: 20
                                type: object
                            type: object
                          secrets:
                            description: Secrets whose keys become variables.
                            items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            maxItems: 20
                            type: array
                          stopSeconds: {description: "How long a stopping pod's calls may go on. It ends as soon as they have. Default: 1200.", maximum: 3600, minimum: 0, type: integer}
                          tolerations:
                            items:
                              properties:
                                effect:
                                  enum: [NoSchedule, PreferNoSchedule, NoExecute]
                                  nullable: true
                                  type: string
                                key: {maxLength: 512, nullable: true, type: string}
                                operator:
                                  enum: [Equal, Exists]
                                  nullable: true
                                  type: string
                                tolerationSeconds: {nullable: true, type: integer}
                                value: {maxLength: 512, nullable: true, type: string}
                              type: object
                            maxItems: 50
                            type: array
                          volumes:
                            items:
                              description: Files to read, such as a recipe's tasks.
                              properties:
                                claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                                configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                                mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                              type: object
                              x-kubernetes-validations:
                              - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                            maxItems: 20
                            type: array
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
                      autoscaling:
                        nullable: true
                        properties:
                          maxReplicas: {maximum: 1000, minimum: 1, type: integer}
                          metric: {description: "`cpu`, or the name of a pod metric that the cluster's custom metrics API has. Default: \"cpu\".", maxLength: 512, type: string}
                          target: {description: "The mean to keep: for `cpu` a percentage of the request, and else the metric's value. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                        required: [maxReplicas]
                        type: object
                      drainSeconds: {description: "How long a version's pods stay once the route has left them, for the episodes under way. Default: 60.", maximum: 3600, minimum: 0, type: integer}
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Variables that are not secret.
                        maxProperties: 100
                        type: object
                      gpus: {description: 'For each replica. With any, vLLM runs the model across them, and with none the embedded engine does. Default: 0.', maximum: 64, minimum: 0, type: integer}
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        maxProperties: 50
                        type: object
                      replicas: {description: 'With autoscaling, the least. Default: 1.', maximum: 1000, minimum: 1, type: integer}
                      resources:
                        description: Of each pod, GPUs aside.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                        type: object
                      secrets:
                        description: Secrets whose keys become variables.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      startSeconds: {description: 'The time that a pod has to fetch and load the checkpoint and give its probe answer. Default: 1800.', maximum: 3500, minimum: 10, type: integer}
                      stopSeconds: {description: "How long a stopping pod's calls may go on. It ends as soon as they have. Default: 1200.", maximum: 3600, minimum: 0, type: integer}
                      surge: {description: 'Whether new pods may start beside all the old ones. Set it to false where no GPU is spare. Default: true.', type: boolean}
                      tolerations:
                        items:
                          properties:
                            effect:
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {maxLength: 512, nullable: true, type: string}
                            operator:
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {nullable: true, type: integer}
                            value: {maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      vllmArguments:
                        description: More of vLLM's arguments, one word each.
                        items: {maxLength: 512, type: string}
                        maxItems: 100
                        type: array
                      volumes:
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
                  sft:
                    description: A TrainingJob's fields. They replace the stage's `workers`.
                    properties:
                      env:
                        additionalProperties: {maxLength: 32768, type: string}
                        description: Variables that are not secret.
                        maxProperties: 100
                        type: object
                      gpusPerNode: {description: "Each is one rank's, unless a sampler takes it. With none, each pod is one rank on its CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
                      nodeSelector:
                        additionalProperties: {maxLength: 512, type: string}
                        maxProperties: 50
                        type: object
                      nodes: {description: 'Pods. Several form one Ray cluster. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                      priority: {description: "Higher goes first in the operator's queue. Default: 0.", maximum: 1000000, minimum: -1000000, type: integer}
                      priorityClassName: {description: "Kubernetes' own priority, by which its scheduler preempts pods.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queue: {description: "A LocalQueue of Kueue, which then admits the job in the operator's place.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      queuePriorityClass: {description: A WorkloadPriorityClass of Kueue., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                      resources:
                        description: Of each pod, GPUs aside.
                        properties:
                          limits:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                          requests:
                            additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                            maxProperties: 20
                            type: object
                        type: object
                      retries: {description: "After failures of the job's own. Preemption, lost pods and suspension do not count. Default: 3.", maximum: 1000, minimum: 0, type: integer}
                      samplers:
                        description: 'For RL: vLLM on GPUs of the first pod. Unset, the embedded engine samples there, beside the trainer.'
                        nullable: true
                        properties:
                          gpusEach: {description: 'With several, a server splits each matrix among them. Default: 1.', maximum: 64, minimum: 1, type: integer}
                          replicas: {description: 'vLLM servers. Default: 1.', maximum: 64, minimum: 1, type: integer}
                        type: object
                      secrets:
                        description: Secrets whose keys become variables.
                        items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        maxItems: 20
                        type: array
                      sharedMemory: {description: "The size of /dev/shm. What is used of it counts as the pod's memory. Default: \"2Gi\".", pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                      startSeconds: {description: 'If the pods have not all started this long after admission, they are taken down and the job waits again. Default: 600.', maximum: 86400, minimum: 1, type: integer}
                      stopSeconds: {description: 'What a pod that must stop has to finish its step and save. Default: 300.', maximum: 86400, minimum: 1, type: integer}
                      tolerations:
                        items:
                          properties:
                            effect:
                              enum: [NoSchedule, PreferNoSchedule, NoExecute]
                              nullable: true
                              type: string
                            key: {maxLength: 512, nullable: true, type: string}
                            operator:
                              enum: [Equal, Exists]
                              nullable: true
                              type: string
                            tolerationSeconds: {nullable: true, type: integer}
                            value: {maxLength: 512, nullable: true, type: string}
                          type: object
                        maxItems: 50
                        type: array
                      volumes:
                        items:
                          description: Files to read, such as a recipe's tasks.
                          properties:
                            claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                            mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                          type: object
                          x-kubernetes-validations:
                          - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                        maxItems: 20
                        type: array
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .samplers, message: "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on", rule: '!has(self.samplers) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) <= (has(self.gpusPerNode) ? self.gpusPerNode : 0) && (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) < (has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0)'}
                    - {fieldPath: .nodes, message: nodes times gpusPerNode is at most 1024, rule: '(has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0) <= 1024'}
                    - {fieldPath: .queuePriorityClass, message: queuePriorityClass needs a queue, rule: has(self.queue) || !has(self.queuePriorityClass)}
                  suspend: {description: 'The stage under way stops, and no other starts. Serving and a Promotion that has begun go on. Default: false.', type: boolean}
                  timeZone: {description: "The schedule's, by its IANA name. Default: \"UTC\".", maxLength: 64, pattern: '^[A-Za-z][A-Za-z0-9_+/-]*$', type: string}
                type: object
              distill:
                nullable: true
                properties:
                  concurrency: {description: 'Tasks at once. Default: 32.', maximum: 4096, minimum: 1, type: integer}
                  filters:
                    properties:
                      agentic:
                        properties:
                          correctedRepeats: {description: 'How often a run is trained on whose first check was low. Default: 2.', maximum: 100, minimum: 1, type: integer}
                          lowCheck: {description: "The highest score of the team's check that counts as low. Default: 2.", maximum: 3, minimum: 1, type: integer}
                          maxRepeatedCalls: {description: 'Calls that an earlier one has made already. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                          maxWords: {description: 'Of what the student would write, tool calls aside.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minInteractions: {description: 'Tool calls that ran. Default: 5, or 1 for a scripted teacher.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minScore: {description: "The verifier's score, beside its verdict. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                          minWords: {description: 'Of what the student would write, tool calls aside. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                          unreflectedShare: {description: 'Kept, of the runs without reflection. Default: half, none for maths and code, all for a scripted teacher.', maximum: 1, minimum: 0, nullable: true, type: number}
                        type: object
                      instant:
                        properties:
                          correctedRepeats: {description: 'How often a run is trained on whose first check was low. Default: 2.', maximum: 100, minimum: 1, type: integer}
                          lowCheck: {description: "The highest score of the team's check that counts as low. Default: 2.", maximum: 3, minimum: 1, type: integer}
                          maxWords: {description: 'Of what the student would write, tool calls aside.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minScore: {description: "The verifier's score, beside its verdict. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                          minWords: {description: 'Of what the student would write, tool calls aside. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                        type: object
                      reasoning:
                        properties:
                          correctedRepeats: {description: 'How often a run is trained on whose first check was low. Default: 2.', maximum: 100, minimum: 1, type: integer}
                          lowCheck: {description: "The highest score of the team's check that counts as low. Default: 2.", maximum: 3, minimum: 1, type: integer}
                          maxWords: {description: 'Of what the student would write, tool calls aside.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                          minScore: {description: "The verifier's score, beside its verdict. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                          minWords: {description: 'Of what the student would write, tool calls aside. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                        type: object
                    type: object
                  imports:
                    description: Runs that you have. They may stand alone.
                    items:
                      properties:
                        encoding: {description: Of a file that is not Unicode., maxLength: 512, nullable: true, type: string}
                        file: {description: Recorded runs., type: string}
                        layout:
                          description: 'Default: what each row looks like.'
                          enum: [messages, smolagents, alpaca]
                          nullable: true
                          type: string
                        trusted: {description: 'Whether a run counts as right where no answer is known to check it by. Default: false.', type: boolean}
                      required: [file]
                      type: object
                    maxItems: 1000
                    type: array
                  maxDollars: {description: "The teacher's budget, over all restarts. Tasks that have begun are finished, so `concurrency` tasks can pass\nit.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                  maxTasks: {description: 'Of the training split. Default: all.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                  options: {description: The script's., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                  overlap:
                    properties:
                      sets:
                        description: Task files to keep out of the data set, beside the recipe's own validation and test tasks.
                        items:
                          properties:
                            answerKey: {description: Where a row has its answers., maxLength: 512, nullable: true, type: string}
                            encoding: {description: 'Of a file that is not Unicode, such as `cp1252`.', maxLength: 512, nullable: true, type: string}
                            file: {description: A task file., type: string}
                            preset: {description: 'A benchmark, such as `gaia` or `gsm8k`: its fields and its verifier.', maxLength: 512, nullable: true, type: string}
                            questionKey: {description: Where a row has its question. A dot reaches into an object., maxLength: 512, nullable: true, type: string}
                          required: [file]
                          type: object
                        maxItems: 100
                        type: array
                      share: {description: "Of a held-out question's passages. A question that has as many overlaps it. Default: 0.5.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                      words: {description: 'The length of the passages that are compared. Default: 13.', maximum: 100, minimum: 3, type: integer}
                    type: object
                  rlSelection:
                    nullable: true
                    properties:
                      maxPassRate: {description: 'A task that the model solves more often is not taken. Default: 0.3.', maximum: 1, minimum: 0, type: number}
                      model: {description: "Default: the team's reasoning teacher.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      tasks: {description: How many are set aside for RL., maximum: 100000000, minimum: 1, type: integer}
                      tries: {description: 'At each task, without tools. Default: 32.', maximum: 64, minimum: 1, type: integer}
                    required: [tasks]
                    type: object
                  routing:
                    properties:
                      alwaysSolvedShare: {description: 'Kept, of the tasks that their best mode solved in each of several tries. Default: 0.25.', maximum: 1, minimum: 0, type: number}
                      modes:
                        description: 'Default: all that the dialect has.'
                        items:
                          enum: [instant, reasoning, agentic]
                          type: string
                        maxItems: 3
                        minItems: 1
                        nullable: true
                        type: array
                      runsPerTask: {description: "Kept, of a task's usable runs. Default: 1.", maximum: 64, minimum: 1, type: integer}
                      tries: {description: 'Of each task in each mode. Default: 4 for a2fm, else 1.', maximum: 64, minimum: 1, nullable: true, type: integer}
                    type: object
                  teacher: {description: A script that plays the team's roles., maxLength: 512, nullable: true, type: string}
                  team:
                    nullable: true
                    properties:
                      maxRounds: {description: "The thinker's turns. The student's `limits.steps` caps them too. Default: 20.", maximum: 1000, minimum: 1, type: integer}
                      model: {description: 'chat/NAME, or a registered version.', maxLength: 512, minLength: 1, type: string}
                      modelPrices:
                        additionalProperties:
                          description: In dollars. The token prices are those of the A²FM paper.
                          properties:
                            inputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00028.', minimum: 0, type: number}
                            outputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00084.', minimum: 0, type: number}
                            toolFees:
                              additionalProperties: {minimum: 0, type: number}
                              description: Dollars for each call that ran, by tool.
                              type: object
                          type: object
                        description: Other token prices, by model.
                        maxProperties: 100
                        type: object
                      modes:
                        description: Another model for a mode.
                        properties:
                          agentic: {maxLength: 512, minLength: 1, type: string}
                          instant: {maxLength: 512, minLength: 1, type: string}
                          reasoning: {maxLength: 512, minLength: 1, type: string}
                        type: object
                      prices:
                        description: 'Set them: the budget counts in them.'
                        properties:
                          inputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00028.', minimum: 0, type: number}
                          outputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00084.', minimum: 0, type: number}
                          toolFees:
                            additionalProperties: {minimum: 0, type: number}
                            description: Dollars for each call that ran, by tool.
                            type: object
                        type: object
                      reflectEvery: {description: 'Rounds of calls between reflections. 0 is never. Default: 1 for the code dialect, else 2.', maximum: 1000, minimum: 0, nullable: true, type: integer}
                      replyTokens: {description: "At most half of the model's context. Where a brief does not fit, the oldest results are left out. Default: 4096.", maximum: 1048576, minimum: 16, type: integer}
                      retries: {description: 'Of a reply that is cut off or lacks its marker, as a polite refusal does. Default: 2.', maximum: 10, minimum: 0, type: integer}
                      review: {description: 'Whether a reviewer reads each right run for breaches of the instructions. Default: true.', type: boolean}
                      roles:
                        description: Another model for a role. It comes before the mode's.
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
                        properties:
                          frequencyPenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                          presencePenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                          temperature: {description: '0 is greedy. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                          topP: {description: 'Only the likeliest tokens, up to this much probability, are drawn from. Default: 1.0.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                        type: object
                    required: [model]
                    type: object
                type: object
                x-kubernetes-validations:
                - {message: 'Set team or teacher, not both', rule: '!has(self.team) || !has(self.teacher)'}
                - {message: 'Set team, teacher or imports', rule: has(self.team) || has(self.teacher) || has(self.imports) && self.imports.size() > 0}
                - {fieldPath: .options, message: are a scripted teacher's, rule: has(self.teacher) || !has(self.options) || size(dyn(self.options)) == 0}
                - {message: 'rlSelection, routing.modes and routing.tries need a team', rule: 'has(self.team) || !has(self.rlSelection) && !has(self.?routing.modes) && !has(self.?routing.tries)'}
              evaluate:
                nullable: true
                properties:
                  concurrency: {description: 'Episodes at once. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                  maxTasks: {description: 'Of the test split. Default: all.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                  prices:
                    description: In dollars. The token prices are those of the A²FM paper.
                    properties:
                      inputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00028.', minimum: 0, type: number}
                      outputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00084.', minimum: 0, type: number}
                      toolFees:
                        additionalProperties: {minimum: 0, type: number}
                        description: Dollars for each call that ran, by tool.
                        type: object
                    type: object
                type: object
              model:
                nullable: true
                properties:
                  name: {description: "In the registry, where SFT and RL each make a version. Default: the recipe's name.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  precision:
                    description: 'Of checkpoints and matrix products. `auto` is bfloat16 where the hardware has it. The optimiser uses float32. Default: "float32".'
                    enum: [float32, bfloat16, auto]
                    type: string
                  pretrained: {description: 'A model on the Hugging Face hub, or a folder whose path starts with `.`, `/` or `~`. It needs safetensors.', maxLength: 512, minLength: 1, nullable: true, type: string}
                  registered: {description: "NAME:VERSION or NAME@ALIAS, as it stands when the stage first runs. It keeps its habits unless the recipe has\n`agent`.", maxLength: 512, minLength: 1, nullable: true, type: string}
                  scratch:
                    description: A Llama with random weights, and a tokenizer learned from the run's training text.
                    nullable: true
                    properties:
                      heads: {description: 'Of attention. Default: 4.', maximum: 128, minimum: 1, type: integer}
                      layers: {description: 'Of the transformer. Default: 3.', maximum: 64, minimum: 1, type: integer}
                      vocabulary: {description: "An upper bound on the tokenizer's size. Default: 1024.", maximum: 262144, minimum: 300, type: integer}
                      width: {description: 'A multiple of twice `heads`. Default: 128.', maximum: 8192, minimum: 8, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {fieldPath: .width, message: must be a multiple of twice heads, rule: 'self.?width.orValue(128) % (2 * self.?heads.orValue(4)) == 0'}
                type: object
                x-kubernetes-validations:
                - {message: 'Set exactly one of pretrained, registered, scratch', rule: '(has(self.pretrained) ? 1 : 0) + (has(self.registered) ? 1 : 0) + (has(self.scratch) ? 1 : 0) == 1'}
                - {fieldPath: .registered, message: A chat model cannot be trained, rule: "!self.?registered.orValue(\"\").startsWith('chat/')"}
              project: {description: 'Whose tasks, data sets and models these are. Default: "default".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              promote:
                nullable: true
                properties:
                  alias: {description: 'What moves to the candidate if it passes. Default: "production".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  baseline:
                    description: What the candidate is compared with while no version has the alias.
                    enum: [base, sft]
                    nullable: true
                    type: string
                  floor: {description: The least accuracy., maximum: 1, minimum: 0, nullable: true, type: number}
                  margin: {description: 'The loss of accuracy that is tolerated. Default: 0.02.', maximum: 1, minimum: 0, type: number}
                  maxCostOfPass: {description: The most dollars for each right answer., exclusiveMinimum: true, minimum: 0, nullable: true, type: number}
                  minFormatRate: {description: The least share of episodes that obey their mode's schema., maximum: 1, minimum: 0, nullable: true, type: number}
                  minTasks: {description: 'With fewer, the gate is inconclusive. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                type: object
                x-kubernetes-validations:
                - {message: 'Set baseline or floor: the first version has no incumbent to be compared with', rule: has(self.baseline) || has(self.floor)}
              rl:
                nullable: true
                properties:
                  algorithm:
                    description: 'It only chooses the defaults of `groups`, `reward` and `objective`. APO needs the `a2fm` dialect. Default: "apo".'
                    enum: [apo, grpo, dapo]
                    type: string
                  apo:
                    properties:
                      adaptiveRollouts: {description: 'γ: rollouts in which the model chooses. Default: 3.', maximum: 64, minimum: 1, type: integer}
                      easyFrom: {description: 'τ: a query is easy when its forced instant accuracy is at least this. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                      forcedRollouts: {description: 'ρ: rollouts in each forced mode. Default: 3.', maximum: 64, minimum: 0, type: integer}
                      penaltyExponent: {description: 'α, of the penalty for a costly mode on an easy query. Default: 2.0.', exclusiveMinimum: true, minimum: 0, type: number}
                    type: object
                    x-kubernetes-validations:
                    - {message: A group needs at least two rollouts, rule: '3 * self.?forcedRollouts.orValue(3) + self.?adaptiveRollouts.orValue(3) >= 2'}
                  concurrency: {description: 'Episodes at once. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                  decayShare: {description: 'The rate falls to zero along a cosine over this last share of the steps. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                  groups:
                    properties:
                      refills: {description: 'Above 0, groups whose rewards do not vary are dropped, and up to this many times queriesPerStep replace them. Default: 0.', maximum: 100, minimum: 0, type: integer}
                      size: {description: "Rollouts of one query. APO's follow from its own section. Default: 8.", maximum: 256, minimum: 2, type: integer}
                    type: object
                  guards:
                    properties:
                      maxSamplerGap: {description: "The mean distance between the sampler's log-probs and the trainer's. One step of fresh samples is enough. Default: 0.1.", exclusiveMinimum: true, minimum: 0, type: number}
                      maxUnscoredShare: {description: "Of a step's rollouts. More is an outage, so nothing is registered. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                      minEntropyShare: {description: 'The run stops if the entropy falls below this share of its highest. Default: 0.05.', maximum: 1, minimum: 0, type: number}
                      minFormatShare: {description: 'The same for the format rate. Default: 0.25.', maximum: 1, minimum: 0, type: number}
                      minRewardShare: {description: 'The run stops if the reward falls below this share of its best, if that was over 0.1. Default: 0.25.', maximum: 1, minimum: 0, type: number}
                      patience: {description: 'Steps in a row that must break a limit. Default: 5.', maximum: 10000, minimum: 1, type: integer}
                    type: object
                  learningRate: {description: "AdamW's peak rate. Default: 1e-06.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  lora:
                    description: Unset, every weight is trained.
                    nullable: true
                    properties:
                      alpha: {description: "An adapter's output is scaled by alpha / rank. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                      rank: {description: 'Of each adapter. Default: 16.', maximum: 512, minimum: 1, type: integer}
                    type: object
                  maxGradientNorm: {description: 'A longer gradient is scaled down to it. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                  maxStaleness: {description: 'By how many steps sampling may run ahead of training. Not for APO. Default: 0.', maximum: 16, minimum: 0, type: integer}
                  microBatchTokens: {description: 'Bounds memory, and does not change the gradient. A longer example goes alone. Default: 4096.', maximum: 100000000, minimum: 1, type: integer}
                  miniBatches: {description: 'Optimiser updates in one step, each on whole groups. Not for APO. Default: 1.', maximum: 65536, minimum: 1, type: integer}
                  mix:
                    additionalProperties: {minimum: 0, type: number}
                    description: 'Weights by tag for drawing queries. Default: every training task alike.'
                    type: object
                  objective:
                    properties:
                      clipHigh: {description: "A token's ratio is clipped at 1 plus this. Default: 0.2.", exclusiveMinimum: true, minimum: 0, type: number}
                      clipLow: {description: "A token's ratio is clipped at 1 minus this. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                      dualClip: {description: Bounds the ratio of a token whose advantage is negative., exclusiveMinimum: true, minimum: 1, nullable: true, type: number}
                      klWeight: {description: 'Of the divergence from the weights that RL started with. Above 0, each step has one more pass, through those. Default: 0.0.', minimum: 0, type: number}
                      maxImportanceWeight: {description: "Caps the correction for a gap between the sampler's log-probs and the trainer's. Default: 2.0.", minimum: 1, type: number}
                      mean:
                        description: 'What weighs the same in the loss. Default: "sequence".'
                        enum: [sequence, token]
                        type: string
                    type: object
                  queriesPerStep: {description: 'Each gets a group of rollouts. Default: 16.', maximum: 65536, minimum: 1, type: integer}
                  restarts: {description: 'How often the ranks are started again after one is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                  reward:
                    properties:
                      badFormatReward: {description: The whole reward of an episode that breaks its schema., maximum: 1, minimum: -100, nullable: true, type: number}
                      formatWeight: {description: 'The share of the reward that the format earns. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                      overlongShare: {description: "The reward falls by up to 1 over this last share of the agent's outputTokens. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                      repetitionPenalty: {description: 'Taken from an episode that makes the same call twice. Default: 0.0.', maximum: 100, minimum: 0, type: number}
                      requireFormat: {description: 'An episode that breaks its schema loses its score. Default: false.', type: boolean}
                    type: object
                  rolloutWorkers: {description: "Ray actors that play the episodes. With none, the trainer's process does. Default: 0.", maximum: 1024, minimum: 0, type: integer}
                  saveEvery: {description: 'Steps between the saves of the state that a broken run goes on from. Default: 20.', maximum: 100000000, minimum: 1, type: integer}
                  steps: {description: 'Each samples, scores, trains and publishes the weights. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                  temperature: {description: 'Rollouts use no top-p and no penalties, and their context is never shortened. Default: 1.0.', maximum: 2, minimum: 0.01, type: number}
                  validateEvery: {description: 'Steps between validations. The checkpoints and rollouts of these steps are stored. Default: 20.', maximum: 100000000, minimum: 1, type: integer}
                  validationTasks: {description: 'Of the validation split. Default: 500.', maximum: 100000000, minimum: 1, type: integer}
                  validationTolerance: {description: 'The checkpoint kept is the cheapest whose validation accuracy is within this of the best. Default: 0.01.', maximum: 1, minimum: 0, type: number}
                  warmupShare: {description: 'The rate rises in a line over this first share of the steps. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                  weightDecay: {description: 'On matrices only. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                  workers: {description: 'Ranks that share the model and each batch, with a GPU each. Their number does not change the gradient. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                type: object
                x-kubernetes-validations:
                - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
                - {fieldPath: .maxStaleness, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?maxStaleness.orValue(0) == 0"}
                - {fieldPath: .miniBatches, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?miniBatches.orValue(1) == 1"}
                - {fieldPath: .groups.size, message: APO's groups are sized in apo, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?groups.?size.orValue(8) == 8"}
                - {fieldPath: .apo, message: 'is set, and the algorithm is another', rule: "!(self.?algorithm.orValue(\"apo\") != 'apo') || self.?apo.?forcedRollouts.orValue(3) == 3 && self.?apo.?adaptiveRollouts.orValue(3) == 3 && self.?apo.?penaltyExponent.orValue(2.0) == 2.0 && self.?apo.?easyFrom.orValue(0.5) == 0.5"}
                - {fieldPath: .miniBatches, message: is over queriesPerStep, rule: 'self.?miniBatches.orValue(1) <= self.?queriesPerStep.orValue(16)'}
              seed: {description: 'Of every random draw. It does not change how a task file is split. Default: 0.', minimum: 0, type: integer}
              sft:
                nullable: true
                properties:
                  batchSize: {description: 'Examples in one step. Default: 32.', maximum: 100000000, minimum: 1, type: integer}
                  decayShare: {description: 'The rate falls to zero along a cosine over this last share of the steps. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                  epochs: {description: 'Passes over the data set. An example longer than the context is counted and dropped. Default: 3.', exclusiveMinimum: true, maximum: 1000, minimum: 0, type: number}
                  learningRate: {description: "AdamW's peak rate. Default: 1e-05.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  lora:
                    description: Unset, every weight is trained.
                    nullable: true
                    properties:
                      alpha: {description: "An adapter's output is scaled by alpha / rank. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                      rank: {description: 'Of each adapter. Default: 16.', maximum: 512, minimum: 1, type: integer}
                    type: object
                  maxGradientNorm: {description: 'A longer gradient is scaled down to it. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                  microBatchTokens: {description: 'Bounds memory, and does not change the gradient. A longer example goes alone. Default: 4096.', maximum: 100000000, minimum: 1, type: integer}
                  restarts: {description: 'How often the ranks are started again after one is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                  saveEvery: {description: 'Steps between the saves of the state that a broken run goes on from. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                  validateEvery: {description: 'Steps between the measurements of that loss. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                  validationShare: {description: 'Of the questions, up to 500, held out. Their loss chooses the checkpoint; with none, it is the last. Default: 0.02.', maximum: 0.5, minimum: 0, type: number}
                  warmupShare: {description: 'The rate rises in a line over this first share of the steps. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                  weightDecay: {description: 'On matrices only. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                  workers: {description: 'Ranks that share the model and each batch, with a GPU each. Their number does not change the gradient. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                type: object
                x-kubernetes-validations:
                - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
              tasks:
                properties:
                  answerKey: {description: Where a row has its answers., maxLength: 512, nullable: true, type: string}
                  corpus: {description: "Documents to search. Default: the generator's, or a SQuAD file's paragraphs, or else what `afm index` built.", nullable: true, type: string}
                  encoding: {description: 'Of a file that is not Unicode, such as `cp1252`.', maxLength: 512, nullable: true, type: string}
                  file: {description: Questions with their answers., nullable: true, type: string}
                  generator: {description: Instead of a file. It makes its own splits and corpus., maxLength: 512, nullable: true, type: string}
                  index:
                    properties:
                      dense: {description: 'Also embeds the documents, for hybrid retrieval. Default: false.', type: boolean}
                      stemmer:
                        description: 'The language whose word endings are ignored, or `none`. Default: "english".'
                        enum: [none, arabic, danish, dutch, english, finnish, french, german, greek, hungarian, italian, norwegian, portuguese, romanian, russian, spanish, swedish, tamil, turkish]
                        type: string
                    type: object
                  options: {description: The generator's., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                  preset: {description: 'A benchmark, such as `gaia` or `gsm8k`: its fields and its verifier.', maxLength: 512, nullable: true, type: string}
                  production:
                    description: Tasks from production, alone or beside a file's or a generator's.
                    nullable: true
                    properties:
                      approved: {description: 'Whether an answer that was rated good counts as the right one. Default: true.', type: boolean}
                      maxRequests: {description: 'How many of the newest requests with feedback are read. Default: 100000.', maximum: 2000000, minimum: 1, type: integer}
                      model: {description: 'Only those that this model answered: its name in the registry, or `chat/NAME`.', maxLength: 512, nullable: true, type: string}
                    type: object
                  questionKey: {description: Where a row has its question. A dot reaches into an object., maxLength: 512, nullable: true, type: string}
                  testShare: {description: "Of a file's tasks, for the evaluation and the gate. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                  validationShare: {description: "Of a file's tasks, for choosing RL's checkpoint. Sources are kept whole. Default: 0.1.", maximum: 1, minimum: 0, type: number}
                  verifier: {description: "Default: the preset's, `choice` for a file of multiple-choice rows, or else `exact`. It must be set if the file's\nlayout calls for another.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                type: object
                x-kubernetes-validations:
                - {message: 'Set one of file, generator and production, or production and one of the others', rule: 'has(self.file) ? !has(self.generator) : has(self.generator) || has(self.production)'}
                - {message: validationShare and testShare add up to more than 1, rule: 'self.?validationShare.orValue(0.1) + self.?testShare.orValue(0.2) <= 1.0'}
                - {fieldPath: .options, message: are a generator's, rule: has(self.generator) || !has(self.options) || size(dyn(self.options)) == 0}
              upstream:
                properties:
                  maxCalls: {description: "The budget of calls, over all of the run's stages and restarts.", maximum: 1000000000000, minimum: 0, nullable: true, type: integer}
                  maxDollars: {description: "The budget of dollars, over all of the run's stages and restarts.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                  record: {description: The recording that keeps each reply., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  replay: {description: The recording that alone gives the replies., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                type: object
                x-kubernetes-validations:
                - {message: 'Set record or replay, not both', rule: '!has(self.record) || !has(self.replay)'}
            required: [tasks]
            type: object
            x-kubernetes-validations:
            - {fieldPath: .sft, message: needs spec.model, rule: '!has(self.sft) || has(self.model)'}
            - {fieldPath: .sft, message: needs spec.distill, rule: '!has(self.sft) || has(self.distill)'}
            - {fieldPath: .rl, message: needs spec.model, rule: '!has(self.rl) || has(self.model)'}
            - {fieldPath: .evaluate, message: needs spec.model, rule: '!has(self.evaluate) || has(self.model)'}
            - {fieldPath: .promote, message: needs spec.evaluate, rule: '!has(self.promote) || has(self.evaluate)'}
            - {fieldPath: .rl.algorithm, message: 'APO trains the choice of a mode, and only the a2fm dialect has one. Use grpo or dapo', rule: "!has(self.rl) || self.?rl.?algorithm.orValue(\"apo\") != 'apo' || self.?agent.?dialect.orValue(\"a2fm\") == 'a2fm'"}
            - {fieldPath: .tasks.corpus, message: 'is never searched, because spec.agent.tools.corpus is web', rule: "!has(self.tasks.corpus) || self.?agent.?tools.?corpus.orValue(\"\") != 'web'"}
            - {fieldPath: .promote.baseline, message: is no stage before the candidate, rule: "!has(self.promote) || !has(self.promote.baseline) || (self.promote.baseline == 'sft' ? has(self.sft) && has(self.rl) : has(self.sft) || has(self.rl))"}
          status:
            properties:
              accuracy:
                additionalProperties: {type: number}
                description: Of each checkpoint, on the test tasks.
                type: object
              agentModel: {nullable: true, type: string}
              candidate: {nullable: true, type: string}
              conditions:
                items:
                  properties:
                    lastTransitionTime: {format: date-time, type: string}
                    message: {type: string}
                    observedGeneration: {description: 'Default: 0.', type: integer}
                    reason: {type: string}
                    status:
                      enum: ['True', 'False']
                      type: string
                    type: {type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              decision:
                description: Of a gate, of a canary's step, or of a whole promotion.
                enum: [pass, fail, inconclusive]
                nullable: true
                type: string
              ended: {format: date-time, nullable: true, type: string}
              nextRound: {format: date-time, nullable: true, type: string}
              observedGeneration: {description: 'Default: 0.', type: integer}
              pending:
                description: What is still to do, in order. `prepare` finds out which stages can be reused.
                items: {type: string}
                type: array
              phase: {type: string}
              promotion: {nullable: true, type: string}
              revision: {description: A digest of what the round was started for., type: string}
              round: {description: 'One pass through the stages. The rest is about the latest. Default: 0.', type: integer}
              stages:
                additionalProperties: {type: string}
                description: What each finished stage says of its result.
                type: object
              started: {format: date-time, nullable: true, type: string}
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
    - {jsonPath: .status.headline, name: Result, priority: 1, type: string}
    - {jsonPath: .metadata.creationTimestamp, name: Age, priority: 0, type: date}
    name: v1alpha1
    schema:
      openAPIV3Schema:
        description: ''
        properties:
          metadata:
            properties:
              name: {maxLength: 63, type: string}
            type: object
          spec:
            properties:
              env:
                additionalProperties: {maxLength: 32768, type: string}
                description: Variables that are not secret.
                maxProperties: 100
                type: object
              gpusPerNode: {description: "Each is one rank's, unless a sampler takes it. With none, each pod is one rank on its CPUs. Default: 0.", maximum: 64, minimum: 0, type: integer}
              nodeSelector:
                additionalProperties: {maxLength: 512, type: string}
                maxProperties: 50
                type: object
              nodes: {description: 'Pods. Several form one Ray cluster. Default: 1.', maximum: 1024, minimum: 1, type: integer}
              priority: {description: "Higher goes first in the operator's queue. Default: 0.", maximum: 1000000, minimum: -1000000, type: integer}
              priorityClassName: {description: "Kubernetes' own priority, by which its scheduler preempts pods.", maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
              queue: {description: "A LocalQueue of Kueue, which then admits the job in the operator's place.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
              queuePriorityClass: {description: A WorkloadPriorityClass of Kueue., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
              recipe:
                description: A recipe's spec. The job's ranks replace the stage's `workers`.
                properties:
                  agent:
                    description: The habits that the run's checkpoints will carry.
                    properties:
                      dialect:
                        description: 'The format in which the model plans, calls tools and answers. It sets the defaults below. Default: "a2fm".'
                        enum: [a2fm, web, mhqa, code]
                        type: string
                      instructions: {description: "The text before each question. Default: the dialect's own, which describe the offered tools.", maxLength: 1000000, nullable: true, type: string}
                      instructionsFile: {description: 'The same, from a file.', nullable: true, type: string}
                      limits:
                        properties:
                          contextLength: {description: 'All tokens in one episode. Default: 8192.', maximum: 1048576, minimum: 16, type: integer}
                          errors: {description: 'Turns in which no call could be run. Default: 10.', maximum: 1000, minimum: 1, type: integer}
                          outputTokens: {description: 'Sampled tokens in one episode. Default: 8192.', maximum: 1048576, minimum: 1, type: integer}
                          seconds: {description: "Seconds that the model's code may run in one episode. A service that is silent for as long is an outage. Default: 1200.", exclusiveMinimum: true, maximum: 3000, minimum: 0, type: number}
                          steps: {description: 'Turns of the model in one episode. Default: 60.', maximum: 1000, minimum: 1, type: integer}
                          turnTokens: {description: Sampled tokens in one turn., maximum: 1048576, minimum: 1, nullable: true, type: integer}
                        type: object
                      rationales:
                        description: "The sentence that opens each mode. Default: the dialect's own."
                        properties:
                          agentic: {maxLength: 512, type: string}
                          instant: {maxLength: 512, type: string}
                          reasoning: {maxLength: 512, type: string}
                        type: object
                      sampling:
                        properties:
                          frequencyPenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                          presencePenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                          temperature: {description: '0 is greedy. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                          topP: {description: 'Only the likeliest tokens, up to this much probability, are drawn from. Default: 1.0.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                        type: object
                      tools:
                        properties:
                          corpus: {description: "A name, an artifact's id, or `web`. Default: \"default\".", maxLength: 64, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                          offered:
                            description: Built-in tools and your own.
                            items: {maxLength: 128, pattern: '^[A-Za-z0-9_][A-Za-z0-9_.-]*$', type: string}
                            maxItems: 64
                            type: array
                          pageCharacters: {description: 'What a crawl or a tool of your own shows. Default: 4000.', maximum: 200000, minimum: 1, type: integer}
                          searchResults: {description: 'The hits that a search shows. Default: 5.', maximum: 100, minimum: 1, type: integer}
                          snippetCharacters: {description: 'Of each hit. Default: 400.', maximum: 20000, minimum: 1, type: integer}
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set instructions or instructionsFile, not both', rule: '!has(self.instructions) || !has(self.instructionsFile)'}
                  distill:
                    nullable: true
                    properties:
                      concurrency: {description: 'Tasks at once. Default: 32.', maximum: 4096, minimum: 1, type: integer}
                      filters:
                        properties:
                          agentic:
                            properties:
                              correctedRepeats: {description: 'How often a run is trained on whose first check was low. Default: 2.', maximum: 100, minimum: 1, type: integer}
                              lowCheck: {description: "The highest score of the team's check that counts as low. Default: 2.", maximum: 3, minimum: 1, type: integer}
                              maxRepeatedCalls: {description: 'Calls that an earlier one has made already. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                              maxWords: {description: 'Of what the student would write, tool calls aside.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minInteractions: {description: 'Tool calls that ran. Default: 5, or 1 for a scripted teacher.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minScore: {description: "The verifier's score, beside its verdict. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                              minWords: {description: 'Of what the student would write, tool calls aside. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                              unreflectedShare: {description: 'Kept, of the runs without reflection. Default: half, none for maths and code, all for a scripted teacher.', maximum: 1, minimum: 0, nullable: true, type: number}
                            type: object
                          instant:
                            properties:
                              correctedRepeats: {description: 'How often a run is trained on whose first check was low. Default: 2.', maximum: 100, minimum: 1, type: integer}
                              lowCheck: {description: "The highest score of the team's check that counts as low. Default: 2.", maximum: 3, minimum: 1, type: integer}
                              maxWords: {description: 'Of what the student would write, tool calls aside.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minScore: {description: "The verifier's score, beside its verdict. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                              minWords: {description: 'Of what the student would write, tool calls aside. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                            type: object
                          reasoning:
                            properties:
                              correctedRepeats: {description: 'How often a run is trained on whose first check was low. Default: 2.', maximum: 100, minimum: 1, type: integer}
                              lowCheck: {description: "The highest score of the team's check that counts as low. Default: 2.", maximum: 3, minimum: 1, type: integer}
                              maxWords: {description: 'Of what the student would write, tool calls aside.', maximum: 100000000, minimum: 0, nullable: true, type: integer}
                              minScore: {description: "The verifier's score, beside its verdict. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                              minWords: {description: 'Of what the student would write, tool calls aside. Default: 0.', maximum: 100000000, minimum: 0, type: integer}
                            type: object
                        type: object
                      imports:
                        description: Runs that you have. They may stand alone.
                        items:
                          properties:
                            encoding: {description: Of a file that is not Unicode., maxLength: 512, nullable: true, type: string}
                            file: {description: Recorded runs., type: string}
                            layout:
                              description: 'Default: what each row looks like.'
                              enum: [messages, smolagents, alpaca]
                              nullable: true
                              type: string
                            trusted: {description: 'Whether a run counts as right where no answer is known to check it by. Default: false.', type: boolean}
                          required: [file]
                          type: object
                        maxItems: 1000
                        type: array
                      maxDollars: {description: "The teacher's budget, over all restarts. Tasks that have begun are finished, so `concurrency` tasks can pass\nit.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                      maxTasks: {description: 'Of the training split. Default: all.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                      options: {description: The script's., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                      overlap:
                        properties:
                          sets:
                            description: Task files to keep out of the data set, beside the recipe's own validation and test tasks.
                            items:
                              properties:
                                answerKey: {description: Where a row has its answers., maxLength: 512, nullable: true, type: string}
                                encoding: {description: 'Of a file that is not Unicode, such as `cp1252`.', maxLength: 512, nullable: true, type: string}
                                file: {description: A task file., type: string}
                                preset: {description: 'A benchmark, such as `gaia` or `gsm8k`: its fields and its verifier.', maxLength: 512, nullable: true, type: string}
                                questionKey: {description: Where a row has its question. A dot reaches into an object., maxLength: 512, nullable: true, type: string}
                              required: [file]
                              type: object
                            maxItems: 100
                            type: array
                          share: {description: "Of a held-out question's passages. A question that has as many overlaps it. Default: 0.5.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                          words: {description: 'The length of the passages that are compared. Default: 13.', maximum: 100, minimum: 3, type: integer}
                        type: object
                      rlSelection:
                        nullable: true
                        properties:
                          maxPassRate: {description: 'A task that the model solves more often is not taken. Default: 0.3.', maximum: 1, minimum: 0, type: number}
                          model: {description: "Default: the team's reasoning teacher.", maxLength: 512, minLength: 1, nullable: true, type: string}
                          tasks: {description: How many are set aside for RL., maximum: 100000000, minimum: 1, type: integer}
                          tries: {description: 'At each task, without tools. Default: 32.', maximum: 64, minimum: 1, type: integer}
                        required: [tasks]
                        type: object
                      routing:
                        properties:
                          alwaysSolvedShare: {description: 'Kept, of the tasks that their best mode solved in each of several tries. Default: 0.25.', maximum: 1, minimum: 0, type: number}
                          modes:
                            description: 'Default: all that the dialect has.'
                            items:
                              enum: [instant, reasoning, agentic]
                              type: string
                            maxItems: 3
                            minItems: 1
                            nullable: true
                            type: array
                          runsPerTask: {description: "Kept, of a task's usable runs. Default: 1.", maximum: 64, minimum: 1, type: integer}
                          tries: {description: 'Of each task in each mode. Default: 4 for a2fm, else 1.', maximum: 64, minimum: 1, nullable: true, type: integer}
                        type: object
                      teacher: {description: A script that plays the team's roles., maxLength: 512, nullable: true, type: string}
                      team:
                        nullable: true
                        properties:
                          maxRounds: {description: "The thinker's turns. The student's `limits.steps` caps them too. Default: 20.", maximum: 1000, minimum: 1, type: integer}
                          model: {description: 'chat/NAME, or a registered version.', maxLength: 512, minLength: 1, type: string}
                          modelPrices:
                            additionalProperties:
                              description: In dollars. The token prices are those of the A²FM paper.
                              properties:
                                inputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00028.', minimum: 0, type: number}
                                outputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00084.', minimum: 0, type: number}
                                toolFees:
                                  additionalProperties: {minimum: 0, type: number}
                                  description: Dollars for each call that ran, by tool.
                                  type: object
                              type: object
                            description: Other token prices, by model.
                            maxProperties: 100
                            type: object
                          modes:
                            description: Another model for a mode.
                            properties:
                              agentic: {maxLength: 512, minLength: 1, type: string}
                              instant: {maxLength: 512, minLength: 1, type: string}
                              reasoning: {maxLength: 512, minLength: 1, type: string}
                            type: object
                          prices:
                            description: 'Set them: the budget counts in them.'
                            properties:
                              inputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00028.', minimum: 0, type: number}
                              outputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00084.', minimum: 0, type: number}
                              toolFees:
                                additionalProperties: {minimum: 0, type: number}
                                description: Dollars for each call that ran, by tool.
                                type: object
                            type: object
                          reflectEvery: {description: 'Rounds of calls between reflections. 0 is never. Default: 1 for the code dialect, else 2.', maximum: 1000, minimum: 0, nullable: true, type: integer}
                          replyTokens: {description: "At most half of the model's context. Where a brief does not fit, the oldest results are left out. Default: 4096.", maximum: 1048576, minimum: 16, type: integer}
                          retries: {description: 'Of a reply that is cut off or lacks its marker, as a polite refusal does. Default: 2.', maximum: 10, minimum: 0, type: integer}
                          review: {description: 'Whether a reviewer reads each right run for breaches of the instructions. Default: true.', type: boolean}
                          roles:
                            description: Another model for a role. It comes before the mode's.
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
                            properties:
                              frequencyPenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                              presencePenalty: {description: 'On the tokens of one turn. Default: 0.0.', maximum: 2, minimum: -2, type: number}
                              temperature: {description: '0 is greedy. Default: 1.0.', maximum: 2, minimum: 0, type: number}
                              topP: {description: 'Only the likeliest tokens, up to this much probability, are drawn from. Default: 1.0.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                            type: object
                        required: [model]
                        type: object
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set team or teacher, not both', rule: '!has(self.team) || !has(self.teacher)'}
                    - {message: 'Set team, teacher or imports', rule: has(self.team) || has(self.teacher) || has(self.imports) && self.imports.size() > 0}
                    - {fieldPath: .options, message: are a scripted teacher's, rule: has(self.teacher) || !has(self.options) || size(dyn(self.options)) == 0}
                    - {message: 'rlSelection, routing.modes and routing.tries need a team', rule: 'has(self.team) || !has(self.rlSelection) && !has(self.?routing.modes) && !has(self.?routing.tries)'}
                  evaluate:
                    nullable: true
                    properties:
                      concurrency: {description: 'Episodes at once. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                      maxTasks: {description: 'Of the test split. Default: all.', maximum: 100000000, minimum: 1, nullable: true, type: integer}
                      prices:
                        description: In dollars. The token prices are those of the A²FM paper.
                        properties:
                          inputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00028.', minimum: 0, type: number}
                          outputPerThousand: {description: 'Dollars for 1,000 tokens. Default: 0.00084.', minimum: 0, type: number}
                          toolFees:
                            additionalProperties: {minimum: 0, type: number}
                            description: Dollars for each call that ran, by tool.
                            type: object
                        type: object
                    type: object
                  model:
                    nullable: true
                    properties:
                      name: {description: "In the registry, where SFT and RL each make a version. Default: the recipe's name.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      precision:
                        description: 'Of checkpoints and matrix products. `auto` is bfloat16 where the hardware has it. The optimiser uses float32. Default: "float32".'
                        enum: [float32, bfloat16, auto]
                        type: string
                      pretrained: {description: 'A model on the Hugging Face hub, or a folder whose path starts with `.`, `/` or `~`. It needs safetensors.', maxLength: 512, minLength: 1, nullable: true, type: string}
                      registered: {description: "NAME:VERSION or NAME@ALIAS, as it stands when the stage first runs. It keeps its habits unless the recipe has\n`agent`.", maxLength: 512, minLength: 1, nullable: true, type: string}
                      scratch:
                        description: A Llama with random weights, and a tokenizer learned from the run's training text.
                        nullable: true
                        properties:
                          heads: {description: 'Of attention. Default: 4.', maximum: 128, minimum: 1, type: integer}
                          layers: {description: 'Of the transformer. Default: 3.', maximum: 64, minimum: 1, type: integer}
                          vocabulary: {description: "An upper bound on the tokenizer's size. Default: 1024.", maximum: 262144, minimum: 300, type: integer}
                          width: {description: 'A multiple of twice `heads`. Default: 128.', maximum: 8192, minimum: 8, type: integer}
                        type: object
                        x-kubernetes-validations:
                        - {fieldPath: .width, message: must be a multiple of twice heads, rule: 'self.?width.orValue(128) % (2 * self.?heads.orValue(4)) == 0'}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set exactly one of pretrained, registered, scratch', rule: '(has(self.pretrained) ? 1 : 0) + (has(self.registered) ? 1 : 0) + (has(self.scratch) ? 1 : 0) == 1'}
                    - {fieldPath: .registered, message: A chat model cannot be trained, rule: "!self.?registered.orValue(\"\").startsWith('chat/')"}
                  project: {description: 'Whose tasks, data sets and models these are. Default: "default".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                  promote:
                    nullable: true
                    properties:
                      alias: {description: 'What moves to the candidate if it passes. Default: "production".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      baseline:
                        description: What the candidate is compared with while no version has the alias.
                        enum: [base, sft]
                        nullable: true
                        type: string
                      floor: {description: The least accuracy., maximum: 1, minimum: 0, nullable: true, type: number}
                      margin: {description: 'The loss of accuracy that is tolerated. Default: 0.02.', maximum: 1, minimum: 0, type: number}
                      maxCostOfPass: {description: The most dollars for each right answer., exclusiveMinimum: true, minimum: 0, nullable: true, type: number}
                      minFormatRate: {description: The least share of episodes that obey their mode's schema., maximum: 1, minimum: 0, nullable: true, type: number}
                      minTasks: {description: 'With fewer, the gate is inconclusive. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set baseline or floor: the first version has no incumbent to be compared with', rule: has(self.baseline) || has(self.floor)}
                  rl:
                    nullable: true
                    properties:
                      algorithm:
                        description: 'It only chooses the defaults of `groups`, `reward` and `objective`. APO needs the `a2fm` dialect. Default: "apo".'
                        enum: [apo, grpo, dapo]
                        type: string
                      apo:
                        properties:
                          adaptiveRollouts: {description: 'γ: rollouts in which the model chooses. Default: 3.', maximum: 64, minimum: 1, type: integer}
                          easyFrom: {description: 'τ: a query is easy when its forced instant accuracy is at least this. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                          forcedRollouts: {description: 'ρ: rollouts in each forced mode. Default: 3.', maximum: 64, minimum: 0, type: integer}
                          penaltyExponent: {description: 'α, of the penalty for a costly mode on an easy query. Default: 2.0.', exclusiveMinimum: true, minimum: 0, type: number}
                        type: object
                        x-kubernetes-validations:
                        - {message: A group needs at least two rollouts, rule: '3 * self.?forcedRollouts.orValue(3) + self.?adaptiveRollouts.orValue(3) >= 2'}
                      concurrency: {description: 'Episodes at once. Default: 256.', maximum: 4096, minimum: 1, type: integer}
                      decayShare: {description: 'The rate falls to zero along a cosine over this last share of the steps. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                      groups:
                        properties:
                          refills: {description: 'Above 0, groups whose rewards do not vary are dropped, and up to this many times queriesPerStep replace them. Default: 0.', maximum: 100, minimum: 0, type: integer}
                          size: {description: "Rollouts of one query. APO's follow from its own section. Default: 8.", maximum: 256, minimum: 2, type: integer}
                        type: object
                      guards:
                        properties:
                          maxSamplerGap: {description: "The mean distance between the sampler's log-probs and the trainer's. One step of fresh samples is enough. Default: 0.1.", exclusiveMinimum: true, minimum: 0, type: number}
                          maxUnscoredShare: {description: "Of a step's rollouts. More is an outage, so nothing is registered. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                          minEntropyShare: {description: 'The run stops if the entropy falls below this share of its highest. Default: 0.05.', maximum: 1, minimum: 0, type: number}
                          minFormatShare: {description: 'The same for the format rate. Default: 0.25.', maximum: 1, minimum: 0, type: number}
                          minRewardShare: {description: 'The run stops if the reward falls below this share of its best, if that was over 0.1. Default: 0.25.', maximum: 1, minimum: 0, type: number}
                          patience: {description: 'Steps in a row that must break a limit. Default: 5.', maximum: 10000, minimum: 1, type: integer}
                        type: object
                      learningRate: {description: "AdamW's peak rate. Default: 1e-06.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                      lora:
                        description: Unset, every weight is trained.
                        nullable: true
                        properties:
                          alpha: {description: "An adapter's output is scaled by alpha / rank. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                          rank: {description: 'Of each adapter. Default: 16.', maximum: 512, minimum: 1, type: integer}
                        type: object
                      maxGradientNorm: {description: 'A longer gradient is scaled down to it. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                      maxStaleness: {description: 'By how many steps sampling may run ahead of training. Not for APO. Default: 0.', maximum: 16, minimum: 0, type: integer}
                      microBatchTokens: {description: 'Bounds memory, and does not change the gradient. A longer example goes alone. Default: 4096.', maximum: 100000000, minimum: 1, type: integer}
                      miniBatches: {description: 'Optimiser updates in one step, each on whole groups. Not for APO. Default: 1.', maximum: 65536, minimum: 1, type: integer}
                      mix:
                        additionalProperties: {minimum: 0, type: number}
                        description: 'Weights by tag for drawing queries. Default: every training task alike.'
                        type: object
                      objective:
                        properties:
                          clipHigh: {description: "A token's ratio is clipped at 1 plus this. Default: 0.2.", exclusiveMinimum: true, minimum: 0, type: number}
                          clipLow: {description: "A token's ratio is clipped at 1 minus this. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                          dualClip: {description: Bounds the ratio of a token whose advantage is negative., exclusiveMinimum: true, minimum: 1, nullable: true, type: number}
                          klWeight: {description: 'Of the divergence from the weights that RL started with. Above 0, each step has one more pass, through those. Default: 0.0.', minimum: 0, type: number}
                          maxImportanceWeight: {description: "Caps the correction for a gap between the sampler's log-probs and the trainer's. Default: 2.0.", minimum: 1, type: number}
                          mean:
                            description: 'What weighs the same in the loss. Default: "sequence".'
                            enum: [sequence, token]
                            type: string
                        type: object
                      queriesPerStep: {description: 'Each gets a group of rollouts. Default: 16.', maximum: 65536, minimum: 1, type: integer}
                      restarts: {description: 'How often the ranks are started again after one is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                      reward:
                        properties:
                          badFormatReward: {description: The whole reward of an episode that breaks its schema., maximum: 1, minimum: -100, nullable: true, type: number}
                          formatWeight: {description: 'The share of the reward that the format earns. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                          overlongShare: {description: "The reward falls by up to 1 over this last share of the agent's outputTokens. Default: 0.0.", maximum: 1, minimum: 0, type: number}
                          repetitionPenalty: {description: 'Taken from an episode that makes the same call twice. Default: 0.0.', maximum: 100, minimum: 0, type: number}
                          requireFormat: {description: 'An episode that breaks its schema loses its score. Default: false.', type: boolean}
                        type: object
                      rolloutWorkers: {description: "Ray actors that play the episodes. With none, the trainer's process does. Default: 0.", maximum: 1024, minimum: 0, type: integer}
                      saveEvery: {description: 'Steps between the saves of the state that a broken run goes on from. Default: 20.', maximum: 100000000, minimum: 1, type: integer}
                      steps: {description: 'Each samples, scores, trains and publishes the weights. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                      temperature: {description: 'Rollouts use no top-p and no penalties, and their context is never shortened. Default: 1.0.', maximum: 2, minimum: 0.01, type: number}
                      validateEvery: {description: 'Steps between validations. The checkpoints and rollouts of these steps are stored. Default: 20.', maximum: 100000000, minimum: 1, type: integer}
                      validationTasks: {description: 'Of the validation split. Default: 500.', maximum: 100000000, minimum: 1, type: integer}
                      validationTolerance: {description: 'The checkpoint kept is the cheapest whose validation accuracy is within this of the best. Default: 0.01.', maximum: 1, minimum: 0, type: number}
                      warmupShare: {description: 'The rate rises in a line over this first share of the steps. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                      weightDecay: {description: 'On matrices only. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                      workers: {description: 'Ranks that share the model and each batch, with a GPU each. Their number does not change the gradient. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
                    - {fieldPath: .maxStaleness, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?maxStaleness.orValue(0) == 0"}
                    - {fieldPath: .miniBatches, message: APO is strictly on-policy, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?miniBatches.orValue(1) == 1"}
                    - {fieldPath: .groups.size, message: APO's groups are sized in apo, rule: "self.?algorithm.orValue(\"apo\") != 'apo' || self.?groups.?size.orValue(8) == 8"}
                    - {fieldPath: .apo, message: 'is set, and the algorithm is another', rule: "!(self.?algorithm.orValue(\"apo\") != 'apo') || self.?apo.?forcedRollouts.orValue(3) == 3 && self.?apo.?adaptiveRollouts.orValue(3) == 3 && self.?apo.?penaltyExponent.orValue(2.0) == 2.0 && self.?apo.?easyFrom.orValue(0.5) == 0.5"}
                    - {fieldPath: .miniBatches, message: is over queriesPerStep, rule: 'self.?miniBatches.orValue(1) <= self.?queriesPerStep.orValue(16)'}
                  seed: {description: 'Of every random draw. It does not change how a task file is split. Default: 0.', minimum: 0, type: integer}
                  sft:
                    nullable: true
                    properties:
                      batchSize: {description: 'Examples in one step. Default: 32.', maximum: 100000000, minimum: 1, type: integer}
                      decayShare: {description: 'The rate falls to zero along a cosine over this last share of the steps. Default: 0.5.', maximum: 1, minimum: 0, type: number}
                      epochs: {description: 'Passes over the data set. An example longer than the context is counted and dropped. Default: 3.', exclusiveMinimum: true, maximum: 1000, minimum: 0, type: number}
                      learningRate: {description: "AdamW's peak rate. Default: 1e-05.", exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                      lora:
                        description: Unset, every weight is trained.
                        nullable: true
                        properties:
                          alpha: {description: "An adapter's output is scaled by alpha / rank. Default: 32.", maximum: 4096, minimum: 1, type: integer}
                          rank: {description: 'Of each adapter. Default: 16.', maximum: 512, minimum: 1, type: integer}
                        type: object
                      maxGradientNorm: {description: 'A longer gradient is scaled down to it. Default: 1.0.', exclusiveMinimum: true, minimum: 0, type: number}
                      microBatchTokens: {description: 'Bounds memory, and does not change the gradient. A longer example goes alone. Default: 4096.', maximum: 100000000, minimum: 1, type: integer}
                      restarts: {description: 'How often the ranks are started again after one is lost. Default: 3.', maximum: 1000, minimum: 0, type: integer}
                      saveEvery: {description: 'Steps between the saves of the state that a broken run goes on from. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                      validateEvery: {description: 'Steps between the measurements of that loss. Default: 200.', maximum: 100000000, minimum: 1, type: integer}
                      validationShare: {description: 'Of the questions, up to 500, held out. Their loss chooses the checkpoint; with none, it is the last. Default: 0.02.', maximum: 0.5, minimum: 0, type: number}
                      warmupShare: {description: 'The rate rises in a line over this first share of the steps. Default: 0.03.', maximum: 1, minimum: 0, type: number}
                      weightDecay: {description: 'On matrices only. Default: 0.0.', maximum: 1, minimum: 0, type: number}
                      workers: {description: 'Ranks that share the model and each batch, with a GPU each. Their number does not change the gradient. Default: 1.', maximum: 1024, minimum: 1, type: integer}
                    type: object
                    x-kubernetes-validations:
                    - {message: warmupShare and decayShare add up to more than 1, rule: 'self.?warmupShare.orValue(0.03) + self.?decayShare.orValue(0.5) <= 1.000000001'}
                  tasks:
                    properties:
                      answerKey: {description: Where a row has its answers., maxLength: 512, nullable: true, type: string}
                      corpus: {description: "Documents to search. Default: the generator's, or a SQuAD file's paragraphs, or else what `afm index` built.", nullable: true, type: string}
                      encoding: {description: 'Of a file that is not Unicode, such as `cp1252`.', maxLength: 512, nullable: true, type: string}
                      file: {description: Questions with their answers., nullable: true, type: string}
                      generator: {description: Instead of a file. It makes its own splits and corpus., maxLength: 512, nullable: true, type: string}
                      index:
                        properties:
                          dense: {description: 'Also embeds the documents, for hybrid retrieval. Default: false.', type: boolean}
                          stemmer:
                            description: 'The language whose word endings are ignored, or `none`. Default: "english".'
                            enum: [none, arabic, danish, dutch, english, finnish, french, german, greek, hungarian, italian, norwegian, portuguese, romanian, russian, spanish, swedish, tamil, turkish]
                            type: string
                        type: object
                      options: {description: The generator's., maxProperties: 100, type: object, x-kubernetes-preserve-unknown-fields: true}
                      preset: {description: 'A benchmark, such as `gaia` or `gsm8k`: its fields and its verifier.', maxLength: 512, nullable: true, type: string}
                      production:
                        description: Tasks from production, alone or beside a file's or a generator's.
                        nullable: true
                        properties:
                          approved: {description: 'Whether an answer that was rated good counts as the right one. Default: true.', type: boolean}
                          maxRequests: {description: 'How many of the newest requests with feedback are read. Default: 100000.', maximum: 2000000, minimum: 1, type: integer}
                          model: {description: 'Only those that this model answered: its name in the registry, or `chat/NAME`.', maxLength: 512, nullable: true, type: string}
                        type: object
                      questionKey: {description: Where a row has its question. A dot reaches into an object., maxLength: 512, nullable: true, type: string}
                      testShare: {description: "Of a file's tasks, for the evaluation and the gate. Default: 0.2.", maximum: 1, minimum: 0, type: number}
                      validationShare: {description: "Of a file's tasks, for choosing RL's checkpoint. Sources are kept whole. Default: 0.1.", maximum: 1, minimum: 0, type: number}
                      verifier: {description: "Default: the preset's, `choice` for a file of multiple-choice rows, or else `exact`. It must be set if the file's\nlayout calls for another.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set one of file, generator and production, or production and one of the others', rule: 'has(self.file) ? !has(self.generator) : has(self.generator) || has(self.production)'}
                    - {message: validationShare and testShare add up to more than 1, rule: 'self.?validationShare.orValue(0.1) + self.?testShare.orValue(0.2) <= 1.0'}
                    - {fieldPath: .options, message: are a generator's, rule: has(self.generator) || !has(self.options) || size(dyn(self.options)) == 0}
                  upstream:
                    properties:
                      maxCalls: {description: "The budget of calls, over all of the run's stages and restarts.", maximum: 1000000000000, minimum: 0, nullable: true, type: integer}
                      maxDollars: {description: "The budget of dollars, over all of the run's stages and restarts.", maximum: 1000000000, minimum: 0, nullable: true, type: number}
                      record: {description: The recording that keeps each reply., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                      replay: {description: The recording that alone gives the replies., maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
                    type: object
                    x-kubernetes-validations:
                    - {message: 'Set record or replay, not both', rule: '!has(self.record) || !has(self.replay)'}
                required: [tasks]
                type: object
                x-kubernetes-validations:
                - {fieldPath: .sft, message: needs spec.model, rule: '!has(self.sft) || has(self.model)'}
                - {fieldPath: .sft, message: needs spec.distill, rule: '!has(self.sft) || has(self.distill)'}
                - {fieldPath: .rl, message: needs spec.model, rule: '!has(self.rl) || has(self.model)'}
                - {fieldPath: .evaluate, message: needs spec.model, rule: '!has(self.evaluate) || has(self.model)'}
                - {fieldPath: .promote, message: needs spec.evaluate, rule: '!has(self.promote) || has(self.evaluate)'}
                - {fieldPath: .rl.algorithm, message: 'APO trains the choice of a mode, and only the a2fm dialect has one. Use grpo or dapo', rule: "!has(self.rl) || self.?rl.?algorithm.orValue(\"apo\") != 'apo' || self.?agent.?dialect.orValue(\"a2fm\") == 'a2fm'"}
                - {fieldPath: .tasks.corpus, message: 'is never searched, because spec.agent.tools.corpus is web', rule: "!has(self.tasks.corpus) || self.?agent.?tools.?corpus.orValue(\"\") != 'web'"}
                - {fieldPath: .promote.baseline, message: is no stage before the candidate, rule: "!has(self.promote) || !has(self.promote.baseline) || (self.promote.baseline == 'sft' ? has(self.sft) && has(self.rl) : has(self.sft) || has(self.rl))"}
              resources:
                description: Of each pod, GPUs aside.
                properties:
                  limits:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    maxProperties: 20
                    type: object
                  requests:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    maxProperties: 20
                    type: object
                type: object
              retries: {description: "After failures of the job's own. Preemption, lost pods and suspension do not count. Default: 3.", maximum: 1000, minimum: 0, type: integer}
              run: {description: "The run whose stages and checkpoints it goes on from. Default: the job's name.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              samplers:
                description: 'For RL: vLLM on GPUs of the first pod. Unset, the embedded engine samples there, beside the trainer.'
                nullable: true
                properties:
                  gpusEach: {description: 'With several, a server splits each matrix among them. Default: 1.', maximum: 64, minimum: 1, type: integer}
                  replicas: {description: 'vLLM servers. Default: 1.', maximum: 64, minimum: 1, type: integer}
                type: object
              secrets:
                description: Secrets whose keys become variables.
                items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                maxItems: 20
                type: array
              sharedMemory: {description: "The size of /dev/shm. What is used of it counts as the pod's memory. Default: \"2Gi\".", pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
              stage:
                enum: [sft, rl]
                type: string
              startSeconds: {description: 'If the pods have not all started this long after admission, they are taken down and the job waits again. Default: 600.', maximum: 86400, minimum: 1, type: integer}
              stopSeconds: {description: 'What a pod that must stop has to finish its step and save. Default: 300.', maximum: 86400, minimum: 1, type: integer}
              suspend: {description: 'The job saves, and gives up its GPUs. Default: false.', type: boolean}
              tolerations:
                items:
                  properties:
                    effect:
                      enum: [NoSchedule, PreferNoSchedule, NoExecute]
                      nullable: true
                      type: string
                    key: {maxLength: 512, nullable: true, type: string}
                    operator:
                      enum: [Equal, Exists]
                      nullable: true
                      type: string
                    tolerationSeconds: {nullable: true, type: integer}
                    value: {maxLength: 512, nullable: true, type: string}
                  type: object
                maxItems: 50
                type: array
              volumes:
                items:
                  description: Files to read, such as a recipe's tasks.
                  properties:
                    claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                  type: object
                  x-kubernetes-validations:
                  - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                maxItems: 20
                type: array
            required: [stage, recipe]
            type: object
            x-kubernetes-validations:
            - {fieldPath: .samplers, message: "The samplers' GPUs must fit in one pod's gpusPerNode, and leave the job one to train on", rule: '!has(self.samplers) || (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) <= (has(self.gpusPerNode) ? self.gpusPerNode : 0) && (has(self.samplers.replicas) ? self.samplers.replicas : 1) * (has(self.samplers.gpusEach) ? self.samplers.gpusEach : 1) < (has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0)'}
            - {fieldPath: .nodes, message: nodes times gpusPerNode is at most 1024, rule: '(has(self.nodes) ? self.nodes : 1) * (has(self.gpusPerNode) ? self.gpusPerNode : 0) <= 1024'}
            - {fieldPath: .queuePriorityClass, message: queuePriorityClass needs a queue, rule: has(self.queue) || !has(self.queuePriorityClass)}
            - {fieldPath: .stage, message: The recipe has no section for this stage, rule: "self.stage == 'sft' ? has(self.recipe.sft) : has(self.recipe.rl)"}
            - {fieldPath: .samplers, message: Only the stage rl has samplers, rule: self.stage == 'rl' || !has(self.samplers)}
          status:
            properties:
              attempt: {description: 'Rises each time that the pods are taken down, for whatever reason. Default: 1.', type: integer}
              conditions:
                items:
                  properties:
                    lastTransitionTime: {format: date-time, type: string}
                    message: {type: string}
                    observedGeneration: {description: 'Default: 0.', type: integer}
                    reason: {type: string}
                    status:
                      enum: ['True', 'False']
                      type: string
                    type: {type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              failures: {description: 'Those that count against `retries`. Default: 0.', type: integer}
              gpus: {description: 'Default: 0.', type: integer}
              headline: {description: What the finished stage says of its result., type: string}
              metrics:
                additionalProperties: {type: number}
                description: The latest of a few. `afm metrics` has them all.
                type: object
              metricsCursor: {description: 'Default: 0.', type: integer}
              missedStarts: {description: 'Attempts in a row whose pods did not all start in time. Default: 0.', type: integer}
              observedGeneration: {description: 'Default: 0.', type: integer}
              phase: {type: string}
              ranks: {description: 'Default: 0.', type: integer}
              retryAt: {format: date-time, nullable: true, type: string}
              revision: {description: A digest of the spec that the rest is about., type: string}
              step: {description: 'Default: 0.', type: integer}
              stepAt: {format: date-time, nullable: true, type: string}
              totalSteps: {description: 'Default: 0.', type: integer}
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
                description: The pods that take the requests and run the episodes.
                properties:
                  autoscaling:
                    nullable: true
                    properties:
                      maxReplicas: {maximum: 1000, minimum: 1, type: integer}
                      metric: {description: "`cpu`, or the name of a pod metric that the cluster's custom metrics API has. Default: \"cpu\".", maxLength: 512, type: string}
                      target: {description: "The mean to keep: for `cpu` a percentage of the request, and else the metric's value. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                    required: [maxReplicas]
                    type: object
                  env:
                    additionalProperties: {maxLength: 32768, type: string}
                    description: Variables that are not secret.
                    maxProperties: 100
                    type: object
                  nodeSelector:
                    additionalProperties: {maxLength: 512, type: string}
                    maxProperties: 50
                    type: object
                  replicas: {description: 'With autoscaling, the least. Default: 1.', maximum: 1000, minimum: 1, type: integer}
                  resources:
                    description: Of each pod, GPUs aside.
                    properties:
                      limits:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        maxProperties: 20
                        type: object
                      requests:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        maxProperties: 20
                        type: object
                    type: object
                  secrets:
                    description: Secrets whose keys become variables.
                    items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    maxItems: 20
                    type: array
                  stopSeconds: {description: "How long a stopping pod's calls may go on. It ends as soon as they have. Default: 1200.", maximum: 3600, minimum: 0, type: integer}
                  tolerations:
                    items:
                      properties:
                        effect:
                          enum: [NoSchedule, PreferNoSchedule, NoExecute]
                          nullable: true
                          type: string
                        key: {maxLength: 512, nullable: true, type: string}
                        operator:
                          enum: [Equal, Exists]
                          nullable: true
                          type: string
                        tolerationSeconds: {nullable: true, type: integer}
                        value: {maxLength: 512, nullable: true, type: string}
                      type: object
                    maxItems: 50
                    type: array
                  volumes:
                    items:
                      description: Files to read, such as a recipe's tasks.
                      properties:
                        claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                      type: object
                      x-kubernetes-validations:
                      - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                    maxItems: 20
                    type: array
                type: object
                x-kubernetes-validations:
                - {fieldPath: .autoscaling.maxReplicas, message: must be at least replicas, rule: '!has(self.autoscaling) || !has(self.replicas) || self.autoscaling.maxReplicas >= self.replicas'}
              alias: {description: 'Default: "production".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              autoscaling:
                nullable: true
                properties:
                  maxReplicas: {maximum: 1000, minimum: 1, type: integer}
                  metric: {description: "`cpu`, or the name of a pod metric that the cluster's custom metrics API has. Default: \"cpu\".", maxLength: 512, type: string}
                  target: {description: "The mean to keep: for `cpu` a percentage of the request, and else the metric's value. Default: 70.", maximum: 1000000000, minimum: 1, type: integer}
                required: [maxReplicas]
                type: object
              canary:
                description: A Promotion sets and removes this.
                nullable: true
                properties:
                  promotion: {description: The Promotion that asked for it., maxLength: 512, type: string}
                  surge: {description: "With false, its pods are taken from the incumbent's. Default: true.", type: boolean}
                  version: {maximum: 2147483647, minimum: 1, type: integer}
                  weight: {description: The percentage of requests that it gets., maximum: 100, minimum: 0, type: integer}
                  window: {description: The label that both versions' requests are counted under., maxLength: 512, type: string}
                required: [version, weight]
                type: object
              drainSeconds: {description: "How long a version's pods stay once the route has left them, for the episodes under way. Default: 60.", maximum: 3600, minimum: 0, type: integer}
              env:
                additionalProperties: {maxLength: 32768, type: string}
                description: Variables that are not secret.
                maxProperties: 100
                type: object
              gpus: {description: 'For each replica. With any, vLLM runs the model across them, and with none the embedded engine does. Default: 0.', maximum: 64, minimum: 0, type: integer}
              model: {description: Its name in the registry., maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              nodeSelector:
                additionalProperties: {maxLength: 512, type: string}
                maxProperties: 50
                type: object
              project: {description: 'Default: "default".', maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              replicas: {description: 'With autoscaling, the least. Default: 1.', maximum: 1000, minimum: 1, type: integer}
              resources:
                description: Of each pod, GPUs aside.
                properties:
                  limits:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    maxProperties: 20
                    type: object
                  requests:
                    additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                    maxProperties: 20
                    type: object
                type: object
              secrets:
                description: Secrets whose keys become variables.
                items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                maxItems: 20
                type: array
              startSeconds: {description: 'The time that a pod has to fetch and load the checkpoint and give its probe answer. Default: 1800.', maximum: 3500, minimum: 10, type: integer}
              stopSeconds: {description: "How long a stopping pod's calls may go on. It ends as soon as they have. Default: 1200.", maximum: 3600, minimum: 0, type: integer}
              surge: {description: 'Whether new pods may start beside all the old ones. Set it to false where no GPU is spare. Default: true.', type: boolean}
              tolerations:
                items:
                  properties:
                    effect:
                      enum: [NoSchedule, PreferNoSchedule, NoExecute]
                      nullable: true
                      type: string
                    key: {maxLength: 512, nullable: true, type: string}
                    operator:
                      enum: [Equal, Exists]
                      nullable: true
                      type: string
                    tolerationSeconds: {nullable: true, type: integer}
                    value: {maxLength: 512, nullable: true, type: string}
                  type: object
                maxItems: 50
                type: array
              vllmArguments:
                description: More of vLLM's arguments, one word each.
                items: {maxLength: 512, type: string}
                maxItems: 100
                type: array
              volumes:
                items:
                  description: Files to read, such as a recipe's tasks.
                  properties:
                    claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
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
              address: {description: Where to call afm.v1.AgentService., nullable: true, type: string}
              aliasVersion: {description: The one that the alias names. It takes over when its pods are ready., nullable: true, type: integer}
              canary:
                nullable: true
                properties:
                  ready: {description: 'Whether the route is as spec.canary asks. Default: false.', type: boolean}
                  trouble: {description: 'Why its pods do not start, or why it cannot be served.', type: string}
                  version: {type: integer}
                  weight: {description: 'The percentage of requests that the route gives it now. Default: 0.', type: integer}
                  window: {description: The label that requests are counted under now., type: string}
                required: [version]
                type: object
              conditions:
                items:
                  properties:
                    lastTransitionTime: {format: date-time, type: string}
                    message: {type: string}
                    observedGeneration: {description: 'Default: 0.', type: integer}
                    reason: {type: string}
                    status:
                      enum: ['True', 'False']
                      type: string
                    type: {type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              lending: {description: "Whether a canary with no surge has taken main's pods, and they are not yet all back with one version. Default: false.", type: boolean}
              observedGeneration: {description: 'Default: 0.', type: integer}
              phase: {type: string}
              readyReplicas: {nullable: true, type: integer}
              replicas: {description: The model pods that the main version has in normal times., nullable: true, type: integer}
              version: {description: "The one that answers, apart from a canary's share.", nullable: true, type: integer}
              versions:
                description: Each that has pods.
                items:
                  properties:
                    drainingSince: {format: date-time, nullable: true, type: string}
                    readyReplicas: {description: 'Default: 0.', type: integer}
                    replicas: {description: 'Default: 0.', type: integer}
                    role:
                      enum: [main, canary, next, draining]
                      type: string
                    version: {type: integer}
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
        description: ''
        properties:
          metadata:
            properties:
              name: {maxLength: 63, type: string}
            type: object
          spec:
            properties:
              action:
                description: A person's word. `reject` and `abort` end the Promotion at any time before the alias moves.
                enum: [approve, reject, abort]
                nullable: true
                type: string
              agentModel: {description: "Its project, model and alias are the Promotion's.", maxLength: 63, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              candidate: {description: NAME:VERSION., maxLength: 73, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?:[1-9][0-9]{0,8}$', type: string}
              gate:
                description: What is unset stays as in the run's `promote` section.
                properties:
                  baseline:
                    enum: [base, sft]
                    nullable: true
                    type: string
                  floor: {maximum: 1, minimum: 0, nullable: true, type: number}
                  margin: {maximum: 1, minimum: 0, nullable: true, type: number}
                  maxCostOfPass: {exclusiveMinimum: true, minimum: 0, nullable: true, type: number}
                  minFormatRate: {maximum: 1, minimum: 0, nullable: true, type: number}
                  minTasks: {maximum: 100000000, minimum: 1, nullable: true, type: integer}
                type: object
              limits:
                description: How much worse than the incumbent the candidate may be.
                properties:
                  costRatio: {description: 'Of the mean cost of an answer. Default: 1.25.', exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                  errorRateIncrease: {description: 'Default: 0.02.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  formatRateDrop: {description: 'Default: 0.05.', exclusiveMinimum: true, maximum: 1, minimum: 0, type: number}
                  latencyPercentile: {description: 'Default: 95.', maximum: 99, minimum: 50, type: integer}
                  latencyRatio: {description: 'Default: 1.5.', exclusiveMinimum: true, maximum: 1000, minimum: 1, type: number}
                type: object
              needsApproval: {description: 'Whether a passed gate waits for `action: approve`. Default: false.', type: boolean}
              note: {description: 'Recorded with the action: who took it, and why.', maxLength: 512, type: string}
              pod:
                description: Of the gate's Job.
                properties:
                  env:
                    additionalProperties: {maxLength: 32768, type: string}
                    description: Variables that are not secret.
                    maxProperties: 100
                    type: object
                  nodeSelector:
                    additionalProperties: {maxLength: 512, type: string}
                    maxProperties: 50
                    type: object
                  resources:
                    description: Of each pod, GPUs aside.
                    properties:
                      limits:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        maxProperties: 20
                        type: object
                      requests:
                        additionalProperties: {pattern: '^[0-9]*\.?[0-9]+([mkMGTP]|[KMGTP]i)?$', x-kubernetes-int-or-string: true}
                        maxProperties: 20
                        type: object
                    type: object
                  secrets:
                    description: Secrets whose keys become variables.
                    items: {maxLength: 253, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                    maxItems: 20
                    type: array
                  tolerations:
                    items:
                      properties:
                        effect:
                          enum: [NoSchedule, PreferNoSchedule, NoExecute]
                          nullable: true
                          type: string
                        key: {maxLength: 512, nullable: true, type: string}
                        operator:
                          enum: [Equal, Exists]
                          nullable: true
                          type: string
                        tolerationSeconds: {nullable: true, type: integer}
                        value: {maxLength: 512, nullable: true, type: string}
                      type: object
                    maxItems: 50
                    type: array
                  volumes:
                    items:
                      description: Files to read, such as a recipe's tasks.
                      properties:
                        claim: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        configMap: {maxLength: 253, nullable: true, pattern: '^[a-z0-9]([a-z0-9.-]*[a-z0-9])?$', type: string}
                        mountPath: {description: "A recipe's relative paths start at /data. Default: \"/data\".", maxLength: 512, pattern: '^/[^:]+$', type: string}
                      type: object
                      x-kubernetes-validations:
                      - {message: 'Set exactly one of claim, configMap', rule: has(self.claim) != has(self.configMap)}
                    maxItems: 20
                    type: array
                type: object
              readySeconds: {description: "How long a step's split may take to come into force. Default: 1800.", maximum: 2592000, minimum: 0, type: integer}
              run: {description: "Whose test tasks and `promote` section the gate uses. Default: the candidate's run.", maxLength: 63, nullable: true, pattern: '^[a-z0-9]([a-z0-9._-]*[a-z0-9])?$', type: string}
              steps:
                description: With none, or with no incumbent, a passed gate moves the alias.
                items:
                  properties:
                    minRequests: {description: 'The fewest that the candidate must have been sent. Default: 100.', maximum: 100000000, minimum: 1, type: integer}
                    patienceSeconds: {description: 'How much longer the step may wait for enough traffic. Then it is inconclusive. Default: 3600.', maximum: 2592000, minimum: 0, type: integer}
                    seconds: {description: 'The least that the step lasts, unless the candidate does clear harm. Default: 300.', maximum: 2592000, minimum: 0, type: integer}
                    weight: {description: "The candidate's share of the requests, in percent.", maximum: 100, minimum: 1, type: integer}
                  required: [weight]
                  type: object
                maxItems: 20
                type: array
              surge: {description: "False where there is no spare GPU: the candidate's replicas are taken from the incumbent's. Default: true.", type: boolean}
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
              against: {description: The incumbent or the baseline that the gate compared with., nullable: true, type: string}
              alias: {nullable: true, type: string}
              conditions:
                items:
                  properties:
                    lastTransitionTime: {format: date-time, type: string}
                    message: {type: string}
                    observedGeneration: {description: 'Default: 0.', type: integer}
                    reason: {type: string}
                    status:
                      enum: ['True', 'False']
                      type: string
                    type: {type: string}
                  required: [type, status, reason, lastTransitionTime]
                  type: object
                type: array
                x-kubernetes-list-map-keys: [type]
                x-kubernetes-list-type: map
              decision:
                description: Of a gate, of a canary's step, or of a whole promotion.
                enum: [pass, fail, inconclusive]
                nullable: true
                type: string
              evidence: {description: "The gate's, as an artifact's id.", nullable: true, type: string}
              gateAttempt: {nullable: true, type: integer}
              gateRetryAt: {format: date-time, nullable: true, type: string}
              observedGeneration: {description: 'Default: 0.', type: integer}
              observedWeight: {nullable: true, type: number}
              phase: {type: string}
              project: {description: "The AgentModel's, from when this Promotion's turn came.", nullable: true, type: string}
              reason:
                enum: [Promoted, GateFailed, RolledBack, Rejected, Aborted, GateInconclusive, CanaryInconclusive, AliasMoved, AgentModelChanged, Deleted, GateError, InvalidInput]
                nullable: true
                type: string
              reasons:
                items: {type: string}
                type: array
              steps:
                items:
                  properties:
                    asked: {format: date-time, type: string}
                    candidate:
                      nullable: true
                      properties:
                        errorRate: {nullable: true, type: number}
                        formatRate: {nullable: true, type: number}
                        latencySeconds: {description: At limits.latencyPercentile., nullable: true, type: number}
                        meanCost: {description: In dollars., nullable: true, type: number}
                        requests: {type: integer}
                      required: [requests]
                      type: object
                    decision:
                      description: Of a gate, of a canary's step, or of a whole promotion.
                      enum: [pass, fail, inconclusive]
                      nullable: true
                      type: string
                    incumbent:
                      description: At a weight of 100, from the last step in which it served.
                      nullable: true
                      properties:
                        errorRate: {nullable: true, type: number}
                        formatRate: {nullable: true, type: number}
                        latencySeconds: {description: At limits.latencyPercentile., nullable: true, type: number}
                        meanCost: {description: In dollars., nullable: true, type: number}
                        requests: {type: integer}
                      required: [requests]
                      type: object
                    observedWeight: {nullable: true, type: number}
                    reasons:
                      items: {type: string}
                      type: array
                    started: {description: When the split was found to be in force., format: date-time, nullable: true, type: string}
                    wantedWeight: {description: 'In percent. At 0, the incumbent is measured before it gives way.', type: integer}
                  required: [wantedWeight, asked]
                  type: object
                type: array
              wantedWeight: {description: The latest step's., nullable: true, type: integer}
            type: object
        required: [spec]
        type: object
    served: true
    storage: true
    subresources:
      status: {}
