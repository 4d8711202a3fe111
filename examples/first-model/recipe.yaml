# A real pretrained model is fine-tuned in a few minutes on a CPU, with no teacher, GPU or key. It learns to pick the
# date out of a message, and is then tested on sentences and days that it has not seen.
#
#   python make_data.py    # Makes up the two files that this recipe reads.
#   afm run
#
# For a task of your own, replace those two files and the instructions, and raise the limits to fit.
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: first-model  # The name of the run, and of the model in the registry.
spec:
  seed: 1
  # The test: questions with their right answers.
  tasks:
    file: questions.csv
    validationShare: 0
    testShare: 1
  agent:
    dialect: native  # The model's own chat format.
    instructions: Reply with only the date in the message, as YYYY-MM-DD.
    sampling: {temperature: 0}
    limits: {steps: 1, outputTokens: 24, contextLength: 256}
  model:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct
    precision: float32
  # What it learns from: conversations in OpenAI's format, one on each line.
  distill:
    imports: [{file: conversations.jsonl}]
  # Supervised fine-tuning.
  sft:
    epochs: 1
    batchSize: 8
    learningRate: 2e-4
    warmupShare: 0.1
    validationShare: 0
  # Asks the test questions of the model before and after that.
  evaluate: {}
  # The gate. If the trained model beats the untrained one, it gets the alias `production`, and `afm up` serves it.
  promote:
    baseline: base
