# Shows DAPO improving a weak model. It has the quickstart's tasks and model, with a tenth of its SFT steps.
# It needs no GPU, key or download.
#
#   afm run recipes/dapo-cpu.yaml
#   afm run recipes/dapo-cpu.yaml --set rl.maxStaleness=1    # Samples the next step's rollouts while it trains.
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: dapo-cpu
spec:
  seed: 1
  tasks:
    generator: rehearsal
    options: {trainTasks: 3000, validationTasks: 300, testTasks: 1000}
    verifier: exact
  agent:
    instructions: ""
    rationales: {instant: Easy, reasoning: Steps, agentic: Tools}
    sampling: {temperature: 1}
    limits: {steps: 3, outputTokens: 80, contextLength: 160}
    tools:
      offered: [web_search, code_execute]
      searchResults: 1
  model:
    scratch: {layers: 3, width: 128, heads: 4}
  distill:
    teacher: rehearsal
  sft:
    epochs: 2.2
    batchSize: 32
    learningRate: 2e-3
    weightDecay: 0.1
    validationShare: 0
  rl:
    algorithm: dapo
    steps: 20
    queriesPerStep: 12
    mix: {fact: 1}  # Trains on fact questions only. On other kinds, the model is right too rarely to learn this fast.
    groups: {maxResamples: 1}
    learningRate: 3e-4
    validateEvery: 10
  evaluate: {}
