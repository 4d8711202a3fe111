# AFM's multi-hop QA agent (Chain-of-Agents, arXiv 2508.13167). The paper trains it by DAPO and the released script by
# PPO: this has the paper's algorithm and the script's sizes. It has not been run at this size. See docs/guides/rl.md.
#
#   afm run recipes/papers/afm-mhqa.yaml --dry-run
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: afm-mhqa
spec:
  tasks:
    file: data/nq-hotpotqa.jsonl  # The training sets of NQ and HotpotQA.
    corpus: data/wiki-18.jsonl
    index: {dense: true}
    verifier: exact
    validationShare: 0.01
    testShare: 0.02
  agent:
    dialect: mhqa
    limits: {steps: 8, outputTokens: 8192, contextLength: 10240}
  model:
    pretrained: Qwen/Qwen2.5-7B-Instruct
    precision: bfloat16
  distill:
    team: {model: chat/teacher}
    maxTasks: 20000  # The authors kept 8,826 teacher runs.
  sft:
    workers: 8
    epochs: 4
    batchSize: 32
    learningRate: 2e-5
    warmupShare: 0.03
    decayShare: 0.97
    microBatchTokens: 10240
  rl:
    algorithm: dapo
    workers: 16
    rolloutWorkers: 8
    steps: 1005
    queriesPerStep: 512
    miniBatches: 2
    groups: {size: 8}
    reward: {overlongShare: 0}
    objective: {clipLow: 0.2, clipHigh: 0.2, dualClip: 3, klWeight: 0.001}
    learningRate: 1e-6
    warmupShare: 0.285
    decayShare: 0
    microBatchTokens: 20480
    validateEvery: 50
    concurrency: 2048
  evaluate: {}
  promote:
    baseline: sft
