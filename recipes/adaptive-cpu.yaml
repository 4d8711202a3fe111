# A²FM's method on a real model and real questions, sized for two cores. One small model learns three modes from public
# data, and APO then teaches it to choose among them. Nothing but the question tells it which kind it has.
# It takes about two hours of one core, and 6 GiB of memory. docs/guides/adaptive.md explains it, and
# docs/reference/results.md has what it achieves.
#
# Put SVAMP, the first 2,000 training problems of GSM8K, and XQuAD's English file in the folder `data` beside this
# file, or name their folder:
#
#   afm run recipes/adaptive-cpu.yaml --set tasks.folder=FOLDER
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: adaptive-cpu
spec:
  seed: 1
  tasks:
    folder: data
    # Weights share out the teacher's tasks. The test tasks are 35%, 12% and 53% from these files.
    files:
      - file: SVAMP.json  # Short word problems. Most take one step, which needs no working.
        tag: svamp
        weight: 40
        verifier: math
        contextKey: Body
        solutionKey: Equation
        testShare: 0.21
      - file: gsm8k-train-2000.jsonl  # Word problems of several steps, which need reasoning.
        tag: gsm8k
        weight: 15
        verifier: math
        solutionKey: answer
        maxCharacters: 200  # Short problems have short solutions, which are quicker to sample.
        testShare: 0.085
      - file: xquad.en.json  # Questions that need a search. Their paragraphs become the corpus.
        tag: xquad
        weight: 45
        verifier: exact
        testShare: 0.26
  agent:
    instructions: ""  # The model learns the format from examples, and instructions would be paid for in every mode.
    rationales: {instant: Easy, reasoning: Steps, agentic: Tools}
    sampling: {temperature: 0.7}
    limits: {steps: 2, outputTokens: 256, contextLength: 512}
    tools:
      offered: [web_search]
      corpus: adaptive
      searchResults: 1
      snippetCharacters: 320
  model:
    pretrained: ibm-granite/granite-4.0-350m
    precision: float32
  distill:
    teacher: worked-solutions
    options: {otherModesShare: 0.3}  # These tasks are taught in a mode that does not suit them, which APO corrects.
    maxTasks: 440
  sft:
    lora: {rank: 16}
    epochs: 1
    batchSize: 8
    learningRate: 4e-4
    warmupShare: 0.06
    decayShare: 0.6
    validationShare: 0
    microBatchTokens: 768
    saveEvery: 10
  rl:
    lora: {rank: 16}
    apo: {forcedRollouts: 1, adaptiveRollouts: 6, failingModeShare: 0.33}
    curriculum: {}  # Draws the tasks that still teach more often.
    steps: 24
    queriesPerStep: 8
    # Questions that need a search push hard towards tools, on every kind of question, so they are drawn less.
    mix: {svamp: 60, gsm8k: 10, xquad: 30}
    temperature: 0.7
    learningRate: 5e-5  # At 1e-4, and with the files' weights for a mix, it searches for everything within three steps.
    warmupShare: 0.2
    decayShare: 0.3
    microBatchTokens: 768
    saveEvery: 4
    validateEvery: 24
    validationTasks: 60
    concurrency: 64
  evaluate:
    checkpoints: [sft, rl]  # The base model does not know the format.
    forcedModes: true
    concurrency: 64
  promote:
    baseline: sft
    margin: 0.02  # The most accuracy that APO may lose.
