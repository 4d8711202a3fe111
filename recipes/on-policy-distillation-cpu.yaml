# On-policy distillation with real models: SmolLM2-360M teaches SmolLM2-135M, token by token, on the student's own
# replies. The questions need no answers. It takes about a quarter of an hour on one core, and about 6 GiB of memory.
# docs/reference/results.md has what it achieves.
#
# Put a few hundred short questions in `data/questions.jsonl` beside this file, as {"question": "..."}, or name a file:
#
#   afm run recipes/on-policy-distillation-cpu.yaml --set tasks.file=nq.jsonl
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: on-policy-distillation-cpu
spec:
  seed: 1
  tasks:
    file: data/questions.jsonl
    maxCharacters: 200
    validationShare: 0.1
    testShare: 0.2
  agent:
    dialect: native
    instructions: Answer in one sentence.
    sampling: {temperature: 1}
    limits: {steps: 1, outputTokens: 40, contextLength: 160}
  model:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    precision: float32
  rl:
    algorithm: opd
    teacher: {pretrained: HuggingFaceTB/SmolLM2-360M-Instruct}
    steps: 28
    queriesPerStep: 4
    groups: {size: 4}  # A group's rollouts share their prompt, which the student then reads once.
    learningRate: 1e-4
    warmupShare: 0.1
    microBatchTokens: 512
    saveEvery: 50
    validateEvery: 14
    guards: {minFormatShare: 0}  # Many replies are cut off at 40 tokens, and their tokens teach all the same.
