# Canary steps and limits for `afm promote --rollout`. docs/operating/releases.md lists the fields.
steps:
  - {weight: 10, seconds: 600}
  - {weight: 50, seconds: 900}
limits: {errorRateIncrease: 0.01, latencyRatio: 1.3}
