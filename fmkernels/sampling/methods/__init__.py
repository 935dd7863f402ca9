"""The integration methods: their options, their grids and their stages."""
