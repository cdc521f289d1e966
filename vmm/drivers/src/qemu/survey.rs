//! Readies a QEMU for a migration without RAM, and asks it what the header has to say.

use anyhow::{Context, Result, anyhow};
use serde_json::{Value, json};

use super::cpu::{Accelerator, Cpu};
use super::header::Header;
use super::request::{Qmp, Question, Request};

/// In bytes a second. At its default limit QEMU sleeps for up to 100 ms between bursts.
const BANDWIDTH: u64 = 1 << 40;

#[derive(Default)]
pub struct Survey {
    is_begun: bool,
    machine: Option<String>,
    accelerator: Option<Accelerator>,
    generation_id: Option<String>,
    outcome: Option<Result<Header, String>>,
}

impl Survey {
    /// Nothing that it asks changes while QEMU lives, so it asks once.
    pub fn begin(&mut self, qmp: &mut Qmp) {
        if std::mem::replace(&mut self.is_begun, true) {
            return;
        }
        // RAM is a shared file, and is left out. A restored QEMU locks its disks only to run.
        let capabilities = ["x-ignore-shared", "events", "late-block-activate"]
            .map(|name| json!({"capability": name, "state": true}));
        let mut ask = |question, command, arguments| {
            qmp.request(Request::Survey(question), command, arguments);
        };
        let capabilities = json!({"capabilities": capabilities});
        ask(
            Question::Capabilities,
            "migrate-set-capabilities",
            capabilities,
        );
        let bandwidth = json!({"max-bandwidth": BANDWIDTH});
        ask(Question::Bandwidth, "migrate-set-parameters", bandwidth);
        let machine = json!({"path": "/machine", "property": "type"});
        ask(Question::Machine, "qom-get", machine);
        ask(Question::GenerationId, "query-vm-generation-id", json!({}));
        ask(Question::Kvm, "query-kvm", json!({}));
    }

    /// What a state of this QEMU begins with, once that is known. A failure is told once, and the
    /// survey can then begin anew.
    pub fn outcome(&mut self) -> Option<Result<Header>> {
        let outcome = self.outcome.clone()?;
        if outcome.is_err() {
            *self = Self::default();
        }
        Some(outcome.map_err(|why| anyhow!(why)))
    }

    pub fn on_reply(&mut self, qmp: &mut Qmp, question: Question, answer: Result<Value, String>) {
        if !self.is_begun || self.outcome.is_some() {
            return;
        }
        match (question, answer) {
            // It refuses if the VM has no such device.
            (Question::GenerationId, answer) => {
                let answer = answer.unwrap_or_default();
                self.generation_id = answer["guid"].as_str().map(str::to_owned);
            }
            (_, Err(why)) => self.outcome = Some(Err(format!("QEMU refused {question:?}: {why}"))),
            (Question::Capabilities | Question::Bandwidth, Ok(_)) => {}
            (Question::Machine, Ok(class)) => {
                let name = class.as_str().and_then(|it| it.strip_suffix("-machine"));
                self.machine = name.map(str::to_owned);
            }
            (Question::Kvm, Ok(kvm)) => {
                let accelerator = match kvm["enabled"] == true {
                    true => Accelerator::Kvm,
                    false => Accelerator::Emulation,
                };
                self.accelerator = Some(accelerator);
                let request = Request::Survey(Question::Cpu);
                qmp.request(
                    request,
                    "query-cpu-model-expansion",
                    accelerator.expansion(),
                );
            }
            // QEMU answers in order, so this is the last.
            (Question::Cpu, Ok(cpu)) => {
                self.outcome = Some(self.header(&cpu).map_err(|error| format!("{error:#}")));
            }
        }
    }

    fn header(&self, cpu: &Value) -> Result<Header> {
        Ok(Header {
            machine: (self.machine.clone()).context("QEMU names no machine type")?,
            accelerator: self.accelerator.context("QEMU names no accelerator")?,
            generation_id: self.generation_id.clone(),
            cpu: Cpu::from_expansion(cpu)?,
        })
    }
}
