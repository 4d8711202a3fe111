# Promotes a version from Argo Workflows. The command line is tested, but this file has not been run on Argo.
# Apply it and promoter-role.yaml in the release's namespace, and then:
#   argo submit --from workflowtemplate/afm-promote -p image=IMAGE -p candidate=support:7 -p agent-model=support
apiVersion: argoproj.io/v1alpha1
kind: WorkflowTemplate
metadata:
  name: afm-promote
spec:
  entrypoint: promote
  serviceAccountName: afm-promoter
  arguments:
    parameters:
      - name: image  # The same image that the chart runs.
      - name: candidate
      - name: agent-model
  templates:
    - name: promote
      # A retried step follows the Promotion that it already made. Exit codes 2, 3 and 4 are final, and are not retried.
      retryStrategy:
        limit: "3"
        retryPolicy: Always
        expression: lastRetry.exitCode not in ["2", "3", "4"]
      inputs:
        artifacts:
          - name: rollout
            path: /tmp/rollout.yaml
            mode: 292  # Readable by all.
            raw:
              data: |
                steps:
                  - {weight: 10, seconds: 600}
                  - {weight: 50, seconds: 900}
      container:
        image: "{{workflow.parameters.image}}"
        command: [afm]
        args:
          - promote
          - "{{workflow.parameters.candidate}}"
          - --agent-model={{workflow.parameters.agent-model}}
          - --rollout=/tmp/rollout.yaml
          - --name={{workflow.name}}
          - --wait
          - --json
