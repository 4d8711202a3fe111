# The whole pipeline on real input, sized for two cores: a small pretrained model learns to search a SQuAD-layout
# file's paragraphs and quote the answer. The teacher is scripted.
#
#   afm run recipes/open-qa-cpu.yaml --set tasks.file=xquad.en.json
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: open-qa-cpu
spec:
  seed: 1
  tasks:
    file: questions.json  # Each article's questions stay in one split. The paragraphs become the search corpus.
    validationShare: 0.05
    testShare: 0.2
    verifier: exact
  agent:
    instructions: |-
      Put default_agent, reasoning_agent or toolcalling_agent in <classification> tags. Only the last may use
      web_search(query), in <tool_call> tags. End with a short answer in <answer> tags.
    rationales:
      instant: I know this.
      reasoning: This needs thought.
      agentic: This needs a search.
    sampling: {temperature: 0.5}
    limits: {steps: 3, outputTokens: 128, contextLength: 640}
    tools:
      offered: [web_search]
      corpus: open-qa
      searchResults: 1
      snippetCharacters: 300
  model:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    precision: auto  # bfloat16 where the processor has instructions for it, else float32.
  distill:
    teacher: search-and-quote
    maxTasks: 900
  sft:
    epochs: 1
    batchSize: 8
    learningRate: 2e-4
    warmupShare: 0.05
    decayShare: 0.8
    validationShare: 0
    microBatchTokens: 1024
  rl:
    steps: 8
    queriesPerStep: 4
    learningRate: 1e-5
    microBatchTokens: 1024
    validateEvery: 4
    validationTasks: 64
    concurrency: 64
  evaluate:
    maxTasks: 300
    concurrency: 64
  promote:
    baseline: base
