"""The forecasts of `horseshoe plan`: whether a run fits, how long it takes, and which layout is fastest."""
