# Runs the whole pipeline on a toy problem, and does not make a useful model. A tiny Llama learns a made-up world whose
# questions are best answered in different modes: instantly, by reasoning, or with tools. It needs no GPU, key or download.
#
#   afm run recipes/quickstart.yaml --dry-run            # Only checks the recipe.
#   afm run recipes/quickstart.yaml                      # Runs it, or resumes it if it was interrupted.
#   afm run recipes/quickstart.yaml --set rl.steps=20    # Repeats only the stages that this changes.
#
# A stage runs if its section is here, and {} takes every default.
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: quickstart  # The name of the run, and of the model in the registry.
spec:
  seed: 1
  # Questions with known answers. For your own, put `file: questions.csv` in place of generator and options.
  tasks:
    generator: rehearsal
    options: {trainTasks: 8000, validationTasks: 1000, testTasks: 2000}
    verifier: exact
  # The agent settings: the prompt, sampling, limits and tools. Each checkpoint carries them.
  agent:
    instructions: ""  # A model this small learns the format from examples, not from being told.
    rationales: {instant: Easy, reasoning: Steps, agentic: Tools}
    sampling: {temperature: 1}
    limits: {steps: 3, outputTokens: 80, contextLength: 160}
    tools:
      offered: [web_search, code_execute]
      corpus: quickstart
      searchResults: 1
  # Where training starts: here from random weights. `pretrained: NAME` takes a Hugging Face model.
  model:
    scratch: {layers: 3, width: 128, heads: 4}
  # A teacher solves the training tasks, and its correct work becomes a data set. Use `team` to have real models teach.
  distill:
    teacher: rehearsal  # A script. It uses a needlessly costly mode on four facts in five, which APO then corrects.
  # Supervised fine-tuning on that data set.
  sft:
    epochs: 4
    batchSize: 16
    learningRate: 2e-3
    weightDecay: 0.1
    saveEvery: 500
    validationShare: 0
  # Reinforcement learning. APO, the default, rewards the cheapest mode that gets a question right.
  rl:
    steps: 60
    queriesPerStep: 16
    apo:
      forcedRollouts: 1  # Of each query, in each mode. The choice of mode is learned from the free rollouts.
      adaptiveRollouts: 4
      failingModeShare: 0.25  # A mode that keeps failing on a kind of task is forced on only a quarter of its queries.
    curriculum: {}  # Draws the tasks that still teach more often, whichever kind they are.
    learningRate: 2.5e-4
    decayShare: 0.3
    validateEvery: 60
    validationTasks: 1000
  # Measures each checkpoint on the test tasks.
  evaluate: {}
  # The gate. If the last checkpoint passes, it gets the alias `production`, and `afm up` serves it.
  promote:
    baseline: sft  # The checkpoint that it is compared with while no version has the alias.
    floor: 0.9  # The lowest accuracy that passes.
