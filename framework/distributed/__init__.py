"""Communication within a site: process groups, ZeRO sharding and the reduction of gradients."""
