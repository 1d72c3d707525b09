report:
  _target_: framework.reports.callback.Report
