-- Will the patient be admitted again within 30 days of this discharge? The path runs through `patients`.
FROM rt_predict('discharges', 'count(admissions.*) > 0', anchor := 'dischtime', horizon := '30 days');
