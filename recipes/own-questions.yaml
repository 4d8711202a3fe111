# A large hosted model, the teacher, answers your questions by searching your documents. A small model learns from the
# answers that were right. docs/start/your-own-data.md explains each step, and adds a tool of your own.
#
# Put questions.csv, with the columns `question` and `answer`, and the folder `documents` beside this file. The teacher
# is the entry `teacher` of AFM_CHAT_MODELS.
#
#   afm run recipes/own-questions.yaml --dry-run    # Lists what is missing, or estimates the teacher's bill.
#   afm distill recipes/own-questions.yaml          # Runs only the teacher. `afm funnel own-questions` shows its work.
#   afm run recipes/own-questions.yaml
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: own-questions  # The name of the run, and of the model in the registry.
spec:
  tasks:
    file: questions.csv  # A fifth is held out for the test, and the gate needs 100 test tasks.
    corpus: documents  # Text, Markdown, HTML, PDF or Word files.
    verifier: exact  # If a right answer can be worded in many ways, use `judge`, which asks a model.
  agent:
    tools: {offered: [web_search]}  # With a corpus, this searches your documents and not the web.
  distill:
    team: {model: chat/teacher}
    filters: {agentic: {minInteractions: 1}}  # Keeps solutions with one search or more. The default is five.
    maxDollars: 5  # The teacher's budget. Set team.prices to your teacher's prices.
  model:
    pretrained: HuggingFaceTB/SmolLM2-135M-Instruct  # Small enough for a CPU. With a GPU, name a larger model.
    precision: auto
  sft: {learningRate: 2e-4}
  evaluate: {}
  promote:
    baseline: base  # The trained model must beat the untrained one.
