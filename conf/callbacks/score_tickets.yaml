# A ticket is triaged correctly if its team and its priority are right. Its issue can be worded in many ways.
defaults: [score, _self_]

score:
  pattern: 'team: (?P<team>\w+)\s+priority: (?P<priority>\w+)'
  count: 32
  max_tokens: 32
