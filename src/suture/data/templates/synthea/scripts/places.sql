-- These scripts leave each table's id out, so Suture gives the ids and keeps them the same from run to run.

-- One location for each patient and each organisation. Patients have their state's name, and the CDM wants its code.
INSERT INTO target.location (
    address_1, city, state, zip, county, latitude, longitude, location_source_value
)
WITH states (code, state) AS (
    VALUES
        ('AL', 'Alabama'), ('AK', 'Alaska'), ('AZ', 'Arizona'), ('AR', 'Arkansas'), ('CA', 'California'),
        ('CO', 'Colorado'), ('CT', 'Connecticut'), ('DE', 'Delaware'), ('DC', 'District of Columbia'),
        ('FL', 'Florida'), ('GA', 'Georgia'), ('HI', 'Hawaii'), ('ID', 'Idaho'), ('IL', 'Illinois'),
        ('IN', 'Indiana'), ('IA', 'Iowa'), ('KS', 'Kansas'), ('KY', 'Kentucky'), ('LA', 'Louisiana'),
        ('ME', 'Maine'), ('MD', 'Maryland'), ('MA', 'Massachusetts'), ('MI', 'Michigan'), ('MN', 'Minnesota'),
        ('MS', 'Mississippi'), ('MO', 'Missouri'), ('MT', 'Montana'), ('NE', 'Nebraska'), ('NV', 'Nevada'),
        ('NH', 'New Hampshire'), ('NJ', 'New Jersey'), ('NM', 'New Mexico'), ('NY', 'New York'),
        ('NC', 'North Carolina'), ('ND', 'North Dakota'), ('OH', 'Ohio'), ('OK', 'Oklahoma'), ('OR', 'Oregon'),
        ('PA', 'Pennsylvania'), ('RI', 'Rhode Island'), ('SC', 'South Carolina'), ('SD', 'South Dakota'),
        ('TN', 'Tennessee'), ('TX', 'Texas'), ('UT', 'Utah'), ('VT', 'Vermont'), ('VA', 'Virginia'),
        ('WA', 'Washington'), ('WV', 'West Virginia'), ('WI', 'Wisconsin'), ('WY', 'Wyoming')
),
places AS (
    SELECT id, address, city, state, zip, county, lat, lon FROM source.patients
    UNION ALL
    SELECT id, address, city, state, zip, NULL, lat, lon FROM source.organizations
)
SELECT p.address, p.city, coalesce(s.code, p.state), p.zip,
       replace(p.county, ' County', ''), p.lat, p.lon, p.id
FROM places p
LEFT JOIN states s ON s.state = p.state;

INSERT INTO target.care_site (care_site_name, location_id, care_site_source_value)
SELECT o.name, l.location_id, o.id
FROM source.organizations o
LEFT JOIN target.location l ON l.location_source_value = o.id;

INSERT INTO target.provider (
    provider_name, specialty_concept_id, care_site_id, gender_concept_id,
    provider_source_value, specialty_source_value, gender_source_value
)
SELECT p.name,
       CASE upper(p.speciality) WHEN 'GENERAL PRACTICE' THEN 38004446 ELSE 0 END,
       c.care_site_id,
       CASE p.gender WHEN 'M' THEN 8507 WHEN 'F' THEN 8532 ELSE 0 END,
       p.id, p.speciality, p.gender
FROM source.providers p
LEFT JOIN target.care_site c ON c.care_site_source_value = p.organization;
