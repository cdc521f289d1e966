//! Compression against more DRAM, in money and carbon: the model of section 3.1 of XFM.

use serde::Serialize;

const HOURS_A_YEAR: f64 = 24.0 * 365.0;
const JOULES_A_KWH: f64 = 3.6e6;

/// Every price. The defaults are the paper's, but for the first two, which it leaves out.
#[derive(Clone, Debug, clap::Args, Serialize)]
#[command(next_help_heading = "Prices")]
pub struct Prices {
    /// The currency of the three prices below, which must then all be given; nothing is converted
    #[arg(long, value_name = "CODE", default_value = "USD", value_parser = currency)]
    #[arg(requires_all = ["dram_price", "cpu_price", "kwh_price"])]
    pub currency: String,
    /// The price of a GB of DRAM
    #[arg(long, value_name = "N", default_value_t = 8.8, value_parser = amount)]
    pub dram_price: f64,
    /// The price of a CPU
    #[arg(long, value_name = "N", default_value_t = 500.0, value_parser = amount)]
    pub cpu_price: f64,
    /// The price of a kWh
    #[arg(long, value_name = "N", default_value_t = 0.12, value_parser = amount)]
    pub kwh_price: f64,
    /// The cores of a CPU
    #[arg(long, value_name = "N", default_value_t = 8.0, value_parser = divisor)]
    pub cpu_cores: f64,
    /// The power of a CPU with all cores busy
    #[arg(long, value_name = "N", default_value_t = 115.0, value_parser = amount)]
    pub cpu_watts: f64,
    /// The size of a DIMM
    #[arg(long, value_name = "N", default_value_t = 64.0, value_parser = divisor)]
    pub dimm_gb: f64,
    /// The power of an idle DIMM
    #[arg(long, value_name = "N", default_value_t = 4.0, value_parser = amount)]
    pub dimm_watts: f64,
    /// Picojoules to fetch a byte from the added DRAM
    #[arg(long, value_name = "N", default_value_t = 88.0, value_parser = amount)]
    pub link_pj: f64,
    /// Kilograms of CO2e to make a GB of DRAM
    #[arg(long, value_name = "N", default_value_t = 1.01, value_parser = amount)]
    pub dram_kg: f64,
    /// Kilograms of CO2e to make a core
    #[arg(long, value_name = "N", default_value_t = 0.625, value_parser = amount)]
    pub core_kg: f64,
    /// Kilograms of CO2e for a kWh
    #[arg(long, value_name = "N", default_value_t = 0.479, value_parser = amount)]
    pub kwh_kg: f64,
}

/// Parses a number that is not negative.
pub fn amount(text: &str) -> Result<f64, &'static str> {
    let number = text.parse().ok();
    number
        .filter(|number| (0.0..=1e12).contains(number))
        .ok_or("it must be a plain number, from 0 to 1e12")
}

fn currency(text: &str) -> Result<String, &'static str> {
    let code = text.trim().to_ascii_uppercase();
    let is_code = code.len() == 3 && code.bytes().all(|letter| letter.is_ascii_uppercase());
    (is_code.then_some(code)).ok_or("it must be a code of three letters, such as EUR")
}

fn divisor(text: &str) -> Result<f64, &'static str> {
    let number = amount(text).ok().filter(|number| *number >= 1.0);
    number.ok_or("it must be a plain number, 1 or more")
}

/// What compression does for a host.
#[derive(Clone, Copy, Debug, Serialize)]
pub struct Load {
    /// The DRAM that it saves.
    pub saved_gb: f64,
    pub promoted_gb_per_minute: f64,
    /// The cores that it keeps busy.
    pub cores: f64,
}

impl Load {
    /// The paper's 512 GB, at 7.65 billion cycles a GB and 2.6 GHz.
    pub fn of_paper(promotion_percent: f64) -> Self {
        let promoted_gb_per_minute = 512.0 * promotion_percent / 100.0;
        Self {
            saved_gb: 512.0,
            promoted_gb_per_minute,
            cores: promoted_gb_per_minute / 60.0 * 7.65e9 / 2.6e9,
        }
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Outlay {
    pub upfront: f64,
    pub yearly: f64,
}

impl Outlay {
    pub fn after(self, years: f64) -> f64 {
        self.upfront + self.yearly * years
    }
}

#[derive(Clone, Copy, Debug, Serialize)]
pub struct Comparison {
    pub compression: Outlay,
    pub dram: Outlay,
    /// When the two have cost the same, if they ever do.
    pub break_even_years: Option<f64>,
}

/// Money, and then kilograms of CO2e.
pub fn compare(load: Load, prices: &Prices) -> [Comparison; 2] {
    let cpus = load.cores / prices.cpu_cores;
    let cpu_kwh = cpus * prices.cpu_watts / 1000.0 * HOURS_A_YEAR;
    let idle_kwh = load.saved_gb / prices.dimm_gb * prices.dimm_watts / 1000.0 * HOURS_A_YEAR;
    let link_joules_a_minute = load.promoted_gb_per_minute * prices.link_pj * 1e-3;
    let link_kwh = link_joules_a_minute * 60.0 * HOURS_A_YEAR / JOULES_A_KWH;
    let outlay = |upfront, yearly| Outlay { upfront, yearly };
    let money = (
        outlay(cpus * prices.cpu_price, cpu_kwh * prices.kwh_price),
        outlay(
            load.saved_gb * prices.dram_price,
            (idle_kwh + link_kwh) * prices.kwh_price,
        ),
    );
    let carbon = (
        outlay(load.cores * prices.core_kg, cpu_kwh * prices.kwh_kg),
        outlay(load.saved_gb * prices.dram_kg, idle_kwh * prices.kwh_kg),
    );
    [money, carbon].map(|(compression, dram)| {
        let years = (dram.upfront - compression.upfront) / (compression.yearly - dram.yearly);
        Comparison {
            compression,
            dram,
            break_even_years: (years.is_finite() && years > 0.0).then_some(years),
        }
    })
}
