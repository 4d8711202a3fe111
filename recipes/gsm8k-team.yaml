# A team of teacher agents solves GSM8K's problems in each of A²FM's modes. The data set keeps each problem's best mode.
# The team's model is the entry `teacher` of AFM_CHAT_MODELS.
#
#   afm distill recipes/gsm8k-team.yaml --set tasks.file=train.jsonl --dry-run
apiVersion: afm.dev/v1alpha1
kind: AgentPipeline
metadata:
  name: gsm8k-team
spec:
  tasks:
    file: gsm8k-train.jsonl
    preset: gsm8k
  agent:
    tools: {offered: [code_execute]}
  distill:
    team:
      model: chat/teacher
      reflectEvery: 1
    filters:
      agentic: {minInteractions: 1}  # Most of these problems need only one tool call.
    maxTasks: 500
    maxDollars: 10
