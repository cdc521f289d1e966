//! The figures of a VM that has several banks, from those of each.

use bellows_pager::{Tracking, VmUsage};
use bellows_policy::Survey;

use super::figures::carry_over;

/// Adds a bank's figures to a VM's. The banks peak at different times, so the peaks are only those
/// that any one has had, or all have now.
pub fn add(total: VmUsage, bank: &VmUsage) -> VmUsage {
    let mut total = carry_over(bank, total);
    total.used_bytes += bank.used_bytes;
    total.resident_bytes += bank.resident_bytes;
    total.huge_bytes += bank.huge_bytes;
    total.pinned_bytes += bank.pinned_bytes;
    total.compressed_bytes += bank.compressed_bytes;
    total.compressed_original_bytes += bank.compressed_original_bytes;
    total.cold_original_bytes += bank.cold_original_bytes;
    total.zero_bytes += bank.zero_bytes;
    total.fragmentation_bytes += bank.fragmentation_bytes;
    total.metadata_bytes += bank.metadata_bytes;
    total.staging_bytes += bank.staging_bytes;
    total.spilled_bytes += bank.spilled_bytes;
    total.snapshot_bytes += bank.snapshot_bytes;
    total.shared_bytes += bank.shared_bytes;
    total.pressure.shortfall_bytes += bank.pressure.shortfall_bytes;
    total.pressure.surplus_bytes += bank.pressure.surplus_bytes;
    total.pressure.guaranteed_bytes += bank.pressure.guaranteed_bytes;
    total.peak_used_bytes = total.peak_used_bytes.max(total.used_bytes);
    total.peak_spilled_bytes = total.peak_spilled_bytes.max(total.spilled_bytes);
    total.blocked = total.blocked.or_else(|| bank.blocked.clone());
    if bank.tracking != Tracking::default() {
        total.tracking = bank.tracking;
    }
    total
}

/// One survey from those of several banks. The finer samples are thinned to the coarsest.
pub fn merge(surveys: &[Survey]) -> Survey {
    let mut merged = Survey {
        stride: surveys.iter().map(|it| it.stride).max().unwrap_or(1),
        ..Survey::default()
    };
    for survey in surveys {
        let strides = |count: u64| count * u64::from(survey.stride) / u64::from(merged.stride);
        let kept = (survey.pages.iter().zip(0..)).filter(|(_, at)| strides(at + 1) > strides(*at));
        merged.pages.extend(kept.map(|(page, _)| page));
        merged.window = merged.window.max(survey.window);
        merged.faults += survey.faults;
        merged.fault_time += survey.fault_time;
        merged.fixed_bytes += survey.fixed_bytes;
    }
    merged
}

#[cfg(test)]
mod tests {
    use bellows_policy::SampledPage;
    use serde_json::Value;

    use super::*;

    #[test]
    fn every_figure_of_a_bank_counts() {
        fn numbers(value: &mut Value, visit: &mut impl FnMut(&mut Value)) {
            match value {
                Value::Number(_) => visit(value),
                Value::Array(items) => items.iter_mut().for_each(|it| numbers(it, visit)),
                Value::Object(fields) => fields.values_mut().for_each(|it| numbers(it, visit)),
                _ => {}
            }
        }
        let mut bank = serde_json::to_value(VmUsage::default()).unwrap();
        numbers(&mut bank, &mut |number| *number = 3.into());
        let bank: VmUsage = serde_json::from_value(bank).unwrap();
        let total = add(bank.clone(), &bank);
        let mut figures = serde_json::to_value(&total).unwrap();
        numbers(&mut figures, &mut |it| assert_eq!(*it, 6, "{total:?}"));
    }

    #[test]
    fn a_merged_survey_stands_for_the_pages_of_all() {
        let page = SampledPage {
            stored_bytes: 1,
            refault: None,
        };
        let survey = |stride| Survey {
            stride,
            pages: vec![page; 600],
            ..Survey::default()
        };
        let merged = merge(&[survey(20), survey(30)]);
        assert_eq!((merged.stride, merged.pages.len()), (30, 1000));
    }
}
