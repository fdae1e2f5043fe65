"""Reads JSON: files with an object on each line, arrays of objects, and FHIR's exports and Bundles.

`files` says which files hold which tables, and imports nothing slow. `tables` reads them, with `cells` to turn objects
into columns, and `repeats` to find repeated keys. `fhir` makes one table of each type of resource, and `bundles` sorts
the resources of mixed files by type.
`versions` finds a resource's newest version, `servers` tells the export's own server from others, and `patient_links`
follows the links between the records of one person.
"""
