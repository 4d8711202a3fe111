# Promotes a version from GitHub Actions. The command line is tested, but this file has not been run there.
# Copy it to .github/workflows/ in a checkout of this project. The secret AFM_KUBECONFIG holds a kubeconfig for the
# service account of promoter-role.yaml, and the runner must be able to reach the API server.
name: Promote
on:
  workflow_dispatch:
    inputs:
      candidate: {description: "NAME:VERSION", required: true}
      agent-model: {description: The AgentModel that serves it, required: true}
permissions:
  contents: read
jobs:
  promote:
    runs-on: ubuntu-latest
    timeout-minutes: 240
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with: {python-version: "3.12"}
      - run: pip install -c constraints.txt '.[kubernetes]'
      - name: Write the kubeconfig
        env:
          CONTENTS: ${{ secrets.AFM_KUBECONFIG }}
        run: umask 077 && printenv CONTENTS > "$RUNNER_TEMP/kubeconfig"
      - name: Promote, and wait for the decision
        env:  # Inputs are passed as variables, so that the shell never reads an input as a command.
          CANDIDATE: ${{ inputs.candidate }}
          AGENT_MODEL: ${{ inputs.agent-model }}
        # A re-run has the same GITHUB_RUN_ID, so it follows the Promotion that it already made.
        run: >-
          afm promote "$CANDIDATE" --agent-model "$AGENT_MODEL" --rollout examples/rollout.yaml
          --kubeconfig "$RUNNER_TEMP/kubeconfig" --namespace afm --name "github-$GITHUB_RUN_ID"
          --wait --json > promotion.json
      - if: always()
        uses: actions/upload-artifact@v4
        with: {name: promotion, path: promotion.json}
