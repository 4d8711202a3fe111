# AFM's code agent (Chain-of-Agents, arXiv 2508.13167), with the settings of the authors' released scripts.
# It has not been run at this size. docs/guides/rl.md says where it differs from those scripts.
#
#   afm run recipes/papers/afm-code.yaml --dry-run
#
# For mathematics, name a file of problems and add --set tasks.verifier=math.
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: afm-code
spec:
  tasks:
    file: data/code.jsonl  # The authors drew on LiveCodeBench v1 to v3 and Codeforces, where a problem has 50 tests.
    verifier: code
    validationShare: 0.02
    testShare: 0.05
  agent:
    dialect: code
    limits: {steps: 8, outputTokens: 16384, contextLength: 20480, seconds: 3000}
  model:
    pretrained: Qwen/Qwen2.5-Coder-32B-Instruct
    precision: bfloat16
  distill:
    team: {model: chat/teacher}
  sft:
    workers: 16
    epochs: 2
    batchSize: 64
    learningRate: 1.4e-5
    warmupShare: 0
    decayShare: 1
    microBatchTokens: 20480
  rl:
    algorithm: dapo
    workers: 64
    rolloutWorkers: 8
    steps: 2000
    queriesPerStep: 256
    miniBatches: 8
    groups: {size: 8, maxResamples: 9}
    reward: {overlongShare: 0}  # The paper, unlike the script, has {requireFormat: true, overlongShare: 0.125}.
    objective: {clipLow: 0.2, clipHigh: 0.28, dualClip: 3}
    learningRate: 1e-6
    warmupShare: 0.005  # 10 steps.
    decayShare: 0
    microBatchTokens: 20480
    saveEvery: 10
    concurrency: 2048
  evaluate: {}
  promote:
    baseline: sft
