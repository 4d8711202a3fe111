# A small pretrained model is trained inside an agent that was written with the OpenAI Agents SDK. The agent answers
# questions about GeoNames' cities, most of which take two lookups. A few worked conversations teach the model the form
# of a call, and RL inside the agent teaches it the rest. The report compares base, SFT and RL on countries that training
# never saw. It takes a little over half an hour of one core.
#
# `afm init own-agent-cpu` writes this recipe with the agent, and prints the commands. Its make_tasks.py writes the
# folder `data` beside this file, and its server.py must be running. docs/guides/frameworks.md explains them.
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: own-agent-cpu
spec:
  seed: 1
  tasks:
    file: data/atlas-tasks.jsonl
    verifier: exact
    validationShare: 0.08
    testShare: 0.25
  agent:
    program:
      url: http://127.0.0.1:8300/episodes  # As a command, each episode would import the SDK again, which takes seconds.
      limits: {calls: 4}  # One more than the longest question needs.
    sampling: {temperature: 1}
    # One turn for each of the agent's calls, so a malformed tool call gets no second chance.
    limits: {steps: 1, turnTokens: 64, outputTokens: 192, contextLength: 1024}
  model:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    precision: float32
  distill:
    imports:
      - file: data/atlas-demonstrations.jsonl  # This model has never called a tool, so RL alone would get no reward.
  sft:
    epochs: 1
    batchSize: 8
    learningRate: 2e-4
    warmupShare: 0.1
    microBatchTokens: 2048
    validationShare: 0
  rl:
    algorithm: grpo
    steps: 24
    queriesPerStep: 8
    groups: {size: 6}
    learningRate: 2e-5
    warmupShare: 0.1
    microBatchTokens: 2048
    guards: {minEntropyShare: 0}  # A call has one right form, so entropy falls to nearly nothing as the model learns.
    saveEvery: 8
    validateEvery: 8
    concurrency: 48
  evaluate:
    concurrency: 48
  promote:
    baseline: sft  # So the gate measures what training inside the agent has added.
    margin: 0
