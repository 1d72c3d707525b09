report:
  _target_: framework.callbacks.report.Report
